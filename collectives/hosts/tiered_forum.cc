#include "collectives/hosts/tiered_forum.h"

#include "base/errors.h"
#include "base/wire.h"
#include "collectives/hosts/traffic.h"
#include "collectives/hosts/tree.h"
#include "collectives/messages.h"

namespace roundel {
namespace {

class TieredForum final : public Forum {
 public:
  explicit TieredForum(Group& group)
      : Forum(group.hosts().self(), group.hosts().members(), Channel::kLeastCapacity),
        group_(group),
        hosts_(group.hosts()),
        local_(group.local()),
        messages_(size()) {
    if (hosts_.seat() == 0) meetings_ = meetings_of(hosts_.host(), hosts_.count());
  }

  std::byte* outbox() override { return local_.outbox(); }

  void publish(std::int64_t bytes) override {
    local_.publish(bytes);
    exchange_.emplace(exchange());
    exchange_->finish();
  }

  bool arrived() override { return exchange_.value().finish(); }

  // A member that is woken wakes those that hear from it, so one post reaches all who listen.
  bool anyone_posted() override {
    const auto has_begun = [this](const Meeting& meeting) {
      return leader_of(meeting.from).is_readable();
    };
    return local_.anyone_posted() || std::ranges::any_of(meetings_, has_begun);
  }

  std::span<const std::byte> message(int member) const override {
    return std::as_bytes(std::span(messages_[member]));
  }

 private:
  Stream& leader_of(int host) { return group_.stream(hosts_.on(host)[0], Flow::negotiation); }

  Task<> exchange() {
    co_await until([this] { return local_.arrived(); });
    Writer own;
    for (int seat = 0; hosts_.seat() == 0 && seat < local_.size(); ++seat) {
      const std::span<const std::byte> message = local_.message(seat);
      own.put_text({reinterpret_cast<const char*>(message.data()), message.size()});
    }
    bundle_ = own.view();
    for (const Meeting& meeting : meetings_) co_await attend(meeting);
    if (local_.size() > 1) {
      std::vector<std::string> handed_out = co_await allgather_messages(local_, std::move(bundle_));
      bundle_ = std::move(handed_out[0]);
    }
    Reader reader(bundle_);
    for (int host = 0; host < hosts_.count(); ++host) {
      for (const int member : hosts_.on(host)) messages_[member] = reader.get_text();
    }
    const auto is_flushed = [this](const Meeting& meeting) {
      return std::ranges::all_of(meeting.to, [this](int to) { return leader_of(to).is_flushed(); });
    };
    co_await until([&] { return std::ranges::all_of(meetings_, is_flushed); });
  }

  Task<> attend(const Meeting& meeting) {
    const std::uint64_t own_length = bundle_.size();
    Traffic traffic;
    for (const int to : meeting.to) {
      traffic.send(leader_of(to))
          .add(&own_length, sizeof own_length)
          .add(bundle_.data(), own_length);
    }
    std::uint64_t length = 0;
    Transfer& incoming = traffic.receive(leader_of(meeting.from)).add(&length, sizeof length);
    while (!incoming.is_done()) co_await until([&] { return traffic.advance(); });
    if (length > static_cast<std::uint64_t>(size()) * (capacity() + sizeof(std::uint32_t))) {
      fail(ErrorCode::system, "a peer's message is too long");
    }
    std::string theirs(length, '\0');
    incoming.add(theirs.data(), length);
    co_await traffic.complete();
    bundle_.insert(meeting.is_lower() ? own_length : 0, theirs);
  }

  Group& group_;
  const HostMap& hosts_;
  Channel& local_;
  /// Empty unless this rank leads its host.
  std::vector<Meeting> meetings_;
  /// The messages of a run of hosts, each after its length.
  std::string bundle_;
  std::vector<std::string_view> messages_;
  std::optional<Strand> exchange_;
};

}  // namespace

std::unique_ptr<Forum> open_tiered_forum(Group& group) {
  return std::make_unique<TieredForum>(group);
}

}  // namespace roundel
