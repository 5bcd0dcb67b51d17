// How the members of a process set agree before they launch GPU work. If one rank cannot launch,
// all must learn it first, or the others would hang inside NCCL.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "collectives/messages.h"
#include "control/bootstrap/agreement.h"

namespace roundel {

/// An allgather of each member's `statement` (any bytes), or of its error.
inline Task<Agreement> agree(ControlChannel& control_channel, std::optional<Error> problem,
                             std::string statement) {
  const std::vector<std::string> messages =
      co_await allgather_messages(control_channel, Agreement::encode(problem, statement));
  Agreement agreement;
  for (const std::string& message : messages) agreement.add_message(message);
  co_return agreement;
}

/// The same, but the statements are merged into one, so the messages do not grow with the job.
inline Task<Agreement> agree_on_one(Communicator& comm, std::optional<Error> problem,
                                    std::string statement, const Merge& merge) {
  const Merge merge_both = [&merge](std::string_view lower, std::string_view upper) {
    Agreement both;
    both.add_message(lower);
    both.add_message(upper);
    return Agreement::encode(both.problem, merge(both.statements[0], both.statements[1]));
  };
  const std::string merged =
      co_await merge_messages(comm, Agreement::encode(problem, statement), merge_both);
  Agreement agreement;
  agreement.add_message(merged);
  co_return agreement;
}

inline Error on_rank(int rank, const Error& error) {
  return make_error(error.code(), "rank {}: {}", rank, error.what());
}

}  // namespace roundel
