#pragma once

#include "collectives/communicator.h"
#include "collectives/hierarchical/arithmetic.h"
#include "collectives/hierarchical/traffic.h"

namespace roundel {

/// Fetches the other hosts' partials of a stretch that this rank owns, and reduces them all.
class Partials {
 public:
  /// `senders` holds each host's member that sends here. A stretch is at most `longest`.
  Partials(Communicator& comm, const Plan& plan, HostArithmetic& arithmetic,
           std::vector<int> senders, std::int64_t longest);

  Task<> fetch(std::int64_t count);
  /// `own` is this host's partial, and `place` the positions of the tensors that it stands for.
  /// Unless it is null, `copy` gets the result too.
  void reduce(const Stretch& own, const Stretch& result, const Stretch& place, std::byte* copy);

 private:
  /// Looks at a host's source if that is a member's input. Any other host has looked for itself.
  void inspect(int host, const Stretch& place) const;
  std::byte* inbox_of(int host) const { return inboxes_ + (host * inbox_bytes_); }

  Communicator& comm_;
  const Plan& plan_;
  HostArithmetic& arithmetic_;
  std::vector<int> senders_;
  std::int64_t inbox_bytes_;
  /// By host. This host's own serves as scratch.
  std::byte* inboxes_;
  std::vector<const std::byte*> sources_;
  Traffic traffic_;
};

}  // namespace roundel
