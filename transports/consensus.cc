#include "transports/consensus.h"

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {

Consensus::Consensus(Bootstrap& bootstrap, const Topology& topology,
                     const std::function<std::string()>& step) {
  constexpr std::uint8_t kFine = 0;
  Writer own;
  try {
    const std::string statement = step();
    own.put(kFine).put_text(statement);
  } catch (const Error& error) {
    own.put(error.code()).put_text(error.what());
  }
  for (const std::string& message : bootstrap.allgather(own.bytes())) {
    Reader reader(message);
    const auto code = reader.get<std::uint8_t>();
    const std::string_view text = reader.get_text();
    if (code != kFine && !problem) {
      problem = make_error(static_cast<ErrorCode>(code), "on {}, {}",
                           topology.describe(static_cast<int>(statements.size())), text);
    }
    statements.emplace_back(code == kFine ? text : "");
  }
}

const std::vector<std::string>& Consensus::require() const {
  if (problem) throw Error(*problem);
  return statements;
}

}  // namespace roundel
