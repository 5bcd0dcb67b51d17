#pragma once

#include <string>
#include <vector>

#include "base/clock.h"
#include "base/process.h"
#include "transports/bootstrap.h"

namespace roundel {

/// Processes or threads of one machine, each connected to the first by a local socket. It is the
/// bootstrap of a launch without MPI, and how shared memory is handed out under any launch.
class LocalGroup final : public Bootstrap {
 public:
  LocalGroup(const std::string& name, const std::string& secret, int rank, int size,
             Patience patience);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(sockets_.size()); }
  std::vector<std::string> allgather(const std::string& message) override;
  std::unique_ptr<Link> open_link() override;

  /// Everyone gets the descriptor that the first member passes in.
  Descriptor share(Descriptor descriptor);

 private:
  void admit_members(const std::string& name, const std::string& secret);
  void send(int member, const std::string& message);
  std::string receive(int member);
  [[noreturn]] void give_up_on(int member) const;

  int rank_;
  Patience patience_;
  std::vector<Descriptor> sockets_;
};

}  // namespace roundel
