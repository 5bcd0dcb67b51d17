#pragma once

#include <string>
#include <vector>

#include "base/clock.h"
#include "transports/bootstrap.h"
#include "transports/meeting/admission.h"

namespace roundel {

/// Ranks that are each connected to the first. A derived class makes the connections.
class Star : public Bootstrap {
 public:
  int rank() const final { return seat_.rank; }
  int size() const final { return seat_.size; }
  std::vector<std::string> allgather(const std::string& message) final;

 protected:
  Star(Seat seat, Patience patience) : seat_(seat), patience_(std::move(patience)) {}

  /// Rank 0 has a connection for each rank, and the others have only that to rank 0.
  void connect(std::vector<Connection> connections) { connections_ = std::move(connections); }
  const Descriptor& socket_to(int member) const { return *connections_[member]; }
  const Patience& patience() const { return patience_; }
  [[noreturn]] void give_up_on(int member) const;

 private:
  void send(int member, std::string_view message);
  std::string receive(int member);

  Seat seat_;
  Patience patience_;
  std::vector<Connection> connections_;
};

}  // namespace roundel
