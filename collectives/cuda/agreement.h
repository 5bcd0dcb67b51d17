#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/wire.h"
#include "collectives/messages.h"

namespace roundel {

/// What the members said before a step that all must take, or none.
struct Agreement {
  /// The problem of the first member that had one.
  std::optional<Error> problem;
  std::vector<std::string> statements;
};

/// Shares each member's statement, or its problem, with all.
inline Task<Agreement> agree(Forum& forum, std::optional<Error> problem, std::string statement) {
  Writer writer;
  writer.put_text(problem ? problem->what() : "")
      .put(problem ? problem->code() : ErrorCode::system);
  writer.put_text(statement);
  const std::vector<std::string> messages = co_await allgather_messages(forum, writer.bytes());
  Agreement agreement;
  for (const std::string& message : messages) {
    Reader reader(message);
    const std::string text(reader.get_text());
    const auto code = reader.get<ErrorCode>();
    if (!text.empty() && !agreement.problem) agreement.problem.emplace(code, text);
    agreement.statements.emplace_back(reader.get_text());
  }
  co_return agreement;
}

inline Error on_rank(int rank, const Error& error) {
  return make_error(error.code(), "rank {}: {}", rank, error.what());
}

}  // namespace roundel
