#pragma once

#include <string>
#include <vector>

#include "base/clock.h"
#include "control/bootstrap/bootstrap.h"
#include "control/bootstrap/rendezvous.h"

namespace roundel {

/// A bootstrap in which every rank is connected to rank 0, which relays allgathers. A derived class
/// makes the connections.
class StarBootstrap : public Bootstrap {
 public:
  int rank() const final { return own_.rank; }
  int size() const final { return own_.size; }
  std::vector<std::string> allgather(const std::string& message) final;

 protected:
  StarBootstrap(RankAndSize rank_and_size, Deadline deadline)
      : own_(rank_and_size), deadline_(std::move(deadline)) {}

  /// Rank 0 has a connection to every other rank, and each of those has one to rank 0.
  void connect(std::vector<EncryptedSocket> members) { connections_ = std::move(members); }
  void connect(EncryptedSocket rank_zero) { connections_.push_back(std::move(rank_zero)); }
  EncryptedSocket& connection_to(int member) { return connections_[std::max(member - 1, 0)]; }
  const Deadline& deadline() const { return deadline_; }
  [[noreturn]] void fail_for_rank(int member) const;

 private:
  void send(int member, std::string_view message);
  std::string receive(int member);

  RankAndSize own_;
  Deadline deadline_;
  std::vector<EncryptedSocket> connections_;
};

}  // namespace roundel
