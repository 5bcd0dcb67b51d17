#include "transports/messenger.h"

#include <array>

#include "base/wire.h"
#include "transports/departure.h"

namespace roundel {
namespace {

constexpr int kFarewellTag = ChannelKey::kTagLimit;
/// Precedes the common part. Its first byte says whether a second message brings a lane.
constexpr std::size_t kHeaderBytes = 16;

using Bytes = std::vector<std::byte>;

}  // namespace

class Messenger::MessageChannel final : public Channel {
 public:
  MessageChannel(Messenger& messenger, const ChannelKey& key)
      : Channel(index_of(key.members, messenger.topology_.rank),
                static_cast<int>(key.members.size())),
        messenger_(messenger),
        link_(*messenger.link_),
        key_(key),
        completed_(messenger.completed_steps_[key]),
        inboxes_(key.members.size()) {
    for (auto& outbox : outboxes_) outbox = std::make_shared<Bytes>(kHeaderBytes + capacity());
  }

  std::byte* outbox() override { return outboxes_[(step_ + 1) % 2]->data() + kHeaderBytes; }

  void post(std::int64_t common_bytes, std::int64_t lane_stride,
            std::span<const std::int64_t> lane_bytes) override {
    const std::byte* common = outbox();
    const std::shared_ptr<Bytes>& owner = outboxes_[++step_ % 2];
    owner->front() = static_cast<std::byte>(lane_stride != 0);
    const auto lane = [&](int member) { return common + common_bytes + (member * lane_stride); };
    own_ = {{common, static_cast<std::size_t>(common_bytes)}, lane(rank())};
    for (int distance = 1; distance < size(); ++distance) {
      const int member = (rank() + distance) % size();
      const int peer = key_.members[member];
      link_.send(peer, key_.tag, {owner->data(), kHeaderBytes + common_bytes}, owner);
      if (lane_stride == 0) continue;
      const std::size_t used = lane_bytes.empty() ? lane_stride : lane_bytes[member];
      link_.send(peer, key_.tag, {lane(member), used}, owner);
    }
  }

  bool arrived() override {
    link_.progress();
    // Sends must finish too: nobody would advance them once this rank is idle.
    bool complete = outboxes_[step_ % 2].use_count() == 1;
    for (int member = 0; member < size(); ++member) {
      if (member != rank() && !receive(member, step_)) complete = false;
    }
    if (complete) {
      completed_ = step_;
    } else {
      require_members(step_);
    }
    return complete;
  }

  bool anyone_posted() override {
    require_members(step_ + 1);
    for (int member = 0; member < size(); ++member) {
      if (member != rank() && receive(member, step_ + 1)) return true;
    }
    return false;
  }

  Parcel parcel(int member) const override {
    if (member == rank()) return own_;
    const Inbox& inbox = inboxes_[member];
    return {std::span(inbox.common).subspan(kHeaderBytes), inbox.lane.data()};
  }

 private:
  struct Inbox {
    Bytes common;
    Bytes lane;
    std::uint64_t common_step = 0;
    std::uint64_t whole_step = 0;
  };

  bool receive(int member, std::uint64_t step) {
    Inbox& inbox = inboxes_[member];
    if (inbox.whole_step == step) return true;
    const int peer = key_.members[member];
    if (inbox.common_step != step && !link_.receive(peer, key_.tag, inbox.common)) return false;
    inbox.common_step = step;
    if (inbox.common[0] != std::byte{0} && !link_.receive(peer, key_.tag, inbox.lane)) return false;
    inbox.whole_step = step;
    return true;
  }

  void require_members(std::uint64_t step) const {
    std::optional<std::pair<std::size_t, int>> first;
    for (auto& [peer, farewell] : messenger_.farewells_) {
      if (index_of(key_.members, peer) < 0 || farewell.progress[key_] >= step) continue;
      if (!first || farewell.predecessors < first->first) first = {farewell.predecessors, peer};
    }
    if (first) throw departure_error(messenger_.topology_, first->second, "");
  }

  Messenger& messenger_;
  Link& link_;
  ChannelKey key_;
  std::uint64_t& completed_;
  std::array<std::shared_ptr<Bytes>, 2> outboxes_;
  std::vector<Inbox> inboxes_;
  Parcel own_;
  std::uint64_t step_ = 0;
};

std::unique_ptr<Channel> Messenger::open(const ChannelKey& key) {
  return std::make_unique<MessageChannel>(*this, key);
}

void Messenger::check_peers() {
  Bytes message;
  for (int peer = 0; peer < topology_.size(); ++peer) {
    if (peer == topology_.rank || !link_->receive(peer, kFarewellTag, message)) continue;
    Reader reader({reinterpret_cast<const char*>(message.data()), message.size()});
    if (const std::string_view reason = reader.get_text(); !reason.empty()) {
      throw departure_error(topology_, peer, reason);
    }
    auto& [predecessors, progress] = farewells_[peer];
    predecessors = reader.get<std::size_t>();
    while (!reader.done()) {
      ChannelKey key{reader.get<int>(), {}};
      for (auto left = reader.get<std::size_t>(); left > 0; --left) {
        key.members.push_back(reader.get<int>());
      }
      progress[key] = reader.get<std::uint64_t>();
    }
  }
}

void Messenger::leave(std::string_view reason) {
  const auto farewell = std::make_shared<Writer>();
  farewell->put_text(reason).put(farewells_.size());
  for (const auto& [key, steps] : completed_steps_) {
    farewell->put(key.tag).put(key.members.size());
    for (const int member : key.members) farewell->put(member);
    farewell->put(steps);
  }
  for (int peer = 0; peer < topology_.size(); ++peer) {
    if (peer == topology_.rank) continue;
    link_->send(peer, kFarewellTag, std::as_bytes(std::span(farewell->view())), farewell);
  }
}

}  // namespace roundel
