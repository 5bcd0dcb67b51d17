#include "control/bootstrap/agreement.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

std::string Agreement::encode(const std::optional<Error>& problem, std::string_view statement) {
  Writer writer;
  writer.put_text(problem ? problem->what() : "");
  return writer.put(problem ? problem->code() : ErrorCode::system).put_text(statement).bytes();
}

void Agreement::add_message(std::string_view message) {
  Reader reader(message);
  const std::string text(reader.get_text());
  const auto code = reader.get<ErrorCode>();
  if (!text.empty() && !problem) problem.emplace(code, text);
  statements.emplace_back(reader.get_text());
}

const std::vector<std::string>& Agreement::require() const {
  if (problem) throw Error(*problem);
  return statements;
}

Agreement try_on_all(Bootstrap& bootstrap, const Topology& topology,
                     const std::function<std::string()>& step) {
  std::optional<Error> problem;
  std::string statement;
  try {
    statement = step();
  } catch (const Error& error) {
    problem = make_error(error.code(), "on {}, {}", topology.describe(topology.rank), error.what());
  }
  Agreement agreement;
  for (const std::string& message : bootstrap.allgather(Agreement::encode(problem, statement))) {
    agreement.add_message(message);
  }
  return agreement;
}

}  // namespace roundel
