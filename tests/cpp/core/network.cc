#include "core/network.h"

#include "roundel/error.h"

namespace roundel::test {

class Network::Endpoint final : public Link {
 public:
  Endpoint(Network& network, int rank) : network_(network), rank_(rank) {}

  ~Endpoint() override {
    const std::scoped_lock lock(network_.mutex_);
    for (const Loan& loan : loans_) detach(*loan.message);
  }

  void send(int peer, int tag, std::span<const std::byte> bytes,
            std::shared_ptr<const void> owner) override {
    const auto lock = enter();
    const auto message = std::make_shared<Message>();
    message->bytes = bytes;
    message->polls_left = network_.random_() % (network_.random_() % 16 == 0 ? 12 : 3);
    if (network_.random_() % 2 == 0) {
      detach(*message);
    } else {
      loans_.push_back({message, std::move(owner)});
    }
    network_.routes_[{rank_, peer, tag}].push_back(message);
  }

  bool receive(int peer, int tag, std::vector<std::byte>& into) override {
    const auto lock = enter();
    auto& route = network_.routes_[{peer, rank_, tag}];
    if (route.empty()) return false;
    Message& message = *route.front();
    if (message.polls_left > 0) {
      --message.polls_left;
      return false;
    }
    into.assign(message.bytes.begin(), message.bytes.end());
    message.is_delivered = true;
    route.pop_front();
    return true;
  }

  void progress() override {
    const auto lock = enter();
    std::erase_if(loans_, [](const Loan& loan) { return loan.message->is_delivered; });
  }

 private:
  /// A message that still points into its sender's memory.
  struct Loan {
    std::shared_ptr<Message> message;
    std::shared_ptr<const void> owner;
  };

  static void detach(Message& message) {
    message.copy.assign(message.bytes.begin(), message.bytes.end());
    message.bytes = message.copy;
  }

  std::unique_lock<std::mutex> enter() {
    std::unique_lock lock(network_.mutex_);
    if (network_.cut_.contains(rank_)) throw Error(ErrorCode::system, "the cable is cut");
    return lock;
  }

  Network& network_;
  int rank_;
  std::vector<Loan> loans_;
};

std::unique_ptr<Link> Network::link(int rank) { return std::make_unique<Endpoint>(*this, rank); }

void Network::cut(int rank) {
  const std::scoped_lock lock(mutex_);
  cut_.insert(rank);
}

}  // namespace roundel::test
