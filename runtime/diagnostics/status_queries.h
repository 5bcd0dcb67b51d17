#pragma once

#include <string>
#include <vector>

#include "control/health/status_store.h"
#include "runtime/diagnostics/debug_protocol.h"
#include "runtime/diagnostics/dump.h"
#include "runtime/watchdog/stacks.h"

namespace roundel {

/// Asks every rank to dump its flight recorder for this failure, even one that makes no further
/// call.
void ask_all_to_dump(StatusStore& status_store, const Error& failure);

/// Serves `roundel status`. It forwards a client's query to all ranks through the `StatusStore`,
/// and answers the queries that other ranks forward. It runs on the reactor.
class StatusQueries {
 public:
  StatusQueries(Reactor& reactor, StatusStore& status_store, const Topology& topology,
                const Recorder& recorder, Dumper& dumper, const StackResponder& stacks);

  /// Sends the client each rank's answer as it arrives. There is no timeout here: the client
  /// disconnects when it has waited long enough.
  Task<> serve(MessageSocket& connection, bool wants_dumps);
  void answer_queries();

 private:
  /// Dumps the recorder, and returns a JSON field with the dump's path or the error.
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
  std::uint64_t version_ = 0;
  /// The last query from each rank.
  std::vector<std::string> queries_;
  /// The tokens of the latest queries. One answer repeats them all, and so serves them all.
  std::string tokens_;
  std::string own_token_;
  int dump_clients_ = 0;
};

}  // namespace roundel
