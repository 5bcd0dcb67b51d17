#pragma once

#include <optional>

#include "collectives/hierarchical/arithmetic.h"
#include "collectives/hierarchical/stages.h"

namespace roundel {

/// The part of an allreduce that one rank carries between hosts, with those in the same seat there.
///
/// Each chunk of the tensors is cut into a slice for each rail. The host reduces a slice into a
/// slot of its rail, the rail replaces that partial with the result, and the host spreads it again.
/// A rank that is alone on its host needs no slots: its rail works on the tensors themselves.
class Rail {
 public:
  /// How many rails a message is worth.
  static int count_for(const Communicator& comm, const Plan& plan);
  /// Seats from `rails` on carry nothing. A whole slice divides evenly into `parts` messages.
  Rail(Communicator& comm, const Plan& plan, const HostArithmetic& arithmetic, int rails,
       int parts);

  bool carries() const { return comm_.hosts().seat() < rails_; }
  /// The member that has this rail on a host.
  int peer_on(int host) const { return comm_.hosts().on(host)[comm_.hosts().seat()]; }
  std::int64_t chunks() const { return ceil_div(plan_.longest, rails_ * slice_size_); }
  std::int64_t slice_size() const { return slice_size_; }
  /// The positions of the tensors that this rail carries.
  Stretch place(std::int64_t chunk) const {
    return slice(plan_.sends[0], chunk, comm_.hosts().seat());
  }
  Stretch partial(std::int64_t chunk) const { return own(plan_.sends[0], chunk); }
  Stretch result(std::int64_t chunk) const { return own(plan_.receives[0], chunk); }

  /// The stages within the host, which every seat runs.
  Task<> serve_host();

  /// Chunks whose partial is ready.
  Tally supplied;
  /// Chunks whose result is complete. The algorithm between hosts counts them.
  Tally delivered;

 private:
  Stretch slice(const Sequence& tensors, std::int64_t chunk, int seat) const;
  Stretch own(const Sequence& tensors, std::int64_t chunk) const;
  Task<> reduce_within(std::int64_t chunk);
  Task<> spread_within(std::int64_t chunk);

  Communicator& comm_;
  const Plan& plan_;
  const HostArithmetic& arithmetic_;
  int rails_;
  std::int64_t slice_size_;
  std::optional<Slots> slots_;
  Plan stage_;
};

}  // namespace roundel
