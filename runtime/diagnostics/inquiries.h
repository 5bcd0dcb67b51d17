#pragma once

#include <string>
#include <vector>

#include "control/health/status_store.h"
#include "runtime/diagnostics/calls.h"
#include "runtime/diagnostics/dump.h"
#include "runtime/watchdog/stacks.h"

namespace roundel {

/// Has every rank dump its recorder for this failure, even one that makes no further call.
void ask_all_to_dump(StatusStore& status_store, const Error& failure);

/// Puts questions to all ranks through the board, and answers theirs. It runs on the reactor.
class Inquiries {
 public:
  Inquiries(Reactor& reactor, StatusStore& status_store, const Topology& topology,
            const Recorder& recorder, Dumper& dumper, const StackResponder& stacks);

  /// Tells the caller who is in the job, and then passes on each rank's answer as it comes. It is
  /// for the caller to hang up on ranks that take too long.
  Task<> serve(MessageSocket& line, bool wants_dumps);
  void answer_questions();

 private:
  std::string roster() const;
  /// Dumps the recorder, and returns the member of an answer that says how that went.
  std::string dump_json() const;
  /// Where in the program its threads are blocked.
  std::string locations_json() const;
  std::string answer(bool wants_dump) const;

  Reactor& reactor_;
  StatusStore& status_store_;
  const Topology& topology_;
  const Recorder& recorder_;
  Dumper& dumper_;
  const StackResponder& stacks_;
  std::uint64_t edition_ = 0;
  /// The last question from each rank.
  std::vector<std::string> questions_;
  /// Those of the latest questions, all of which one answer serves.
  std::string tokens_;
  std::string own_token_;
  int callers_for_dumps_ = 0;
};

}  // namespace roundel
