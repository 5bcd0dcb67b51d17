#pragma once

#include <string>
#include <vector>

#include "base/clock.h"
#include "control/bootstrap/admission.h"
#include "control/bootstrap/bootstrap.h"

namespace roundel {

/// Ranks that are each connected to the first. A derived class makes the connections.
class Star : public Bootstrap {
 public:
  int rank() const final { return seat_.rank; }
  int size() const final { return seat_.size; }
  std::vector<std::string> allgather(const std::string& message) final;

 protected:
  Star(RankAndSize seat, Deadline deadline) : seat_(seat), deadline_(std::move(deadline)) {}

  /// Rank 0 has a connection to each of the others, and they have only that to rank 0.
  void connect(std::vector<EncryptedSocket> members) { connections_ = std::move(members); }
  void connect(EncryptedSocket rank_zero) { connections_.push_back(std::move(rank_zero)); }
  EncryptedSocket& connection_to(int member) { return connections_[std::max(member - 1, 0)]; }
  const Deadline& deadline() const { return deadline_; }
  [[noreturn]] void give_up_on(int member) const;

 private:
  void send(int member, std::string_view message);
  std::string receive(int member);

  RankAndSize seat_;
  Deadline deadline_;
  std::vector<EncryptedSocket> connections_;
};

}  // namespace roundel
