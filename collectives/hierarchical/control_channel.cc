#include "collectives/hierarchical/control_channel.h"

#include "base/wire.h"

namespace roundel {
namespace {

class HierarchicalControlChannel final : public ControlChannel {
 public:
  explicit HierarchicalControlChannel(Communicator& comm)
      : ControlChannel(comm.hosts().self(), comm.hosts().members(), Channel::kMinCapacity),
        hosts_(comm.hosts()),
        local_(comm.local()),
        leaders_(comm.leaders()) {}

  std::byte* outbox() override { return local_.outbox(); }

  void publish(std::int64_t bytes) override {
    local_.publish(bytes);
    exchange_.emplace(exchange());
    exchange_->finish();
  }

  bool arrived() override { return exchange_.value().finish(); }

  // A member that is woken posts too, which wakes its own peers, so one post reaches all members.
  bool anyone_posted() override { return local_.anyone_posted() || leaders_.anyone_posted(); }

  std::span<const std::byte> message(int member) const override {
    return std::as_bytes(std::span(messages_[member]));
  }

 private:
  Task<> exchange() {
    co_await until([this] { return local_.arrived(); });
    Writer own;
    for (int local_rank = 0; hosts_.local_rank() == 0 && local_rank < local_.size(); ++local_rank) {
      const std::span<const std::byte> message = local_.message(local_rank);
      own.put_text({reinterpret_cast<const char*>(message.data()), message.size()});
    }
    const Merge append = [](std::string_view lower, std::string_view upper) {
      return std::string(lower).append(upper);
    };
    bundle_ = co_await leaders_.merge_all(own.bytes(), append);
    messages_.resize(size());
    Reader reader(bundle_);
    for (int host = 0; host < hosts_.count(); ++host) {
      for (const int member : hosts_.on(host)) messages_[member] = reader.get_text();
    }
  }

  const HostMap& hosts_;
  Channel& local_;
  Leaders& leaders_;
  /// All members' messages in host order, each preceded by its length.
  std::string bundle_;
  std::vector<std::string_view> messages_;
  std::optional<Strand> exchange_;
};

}  // namespace

std::unique_ptr<ControlChannel> open_hierarchical_control_channel(Communicator& comm) {
  return std::make_unique<HierarchicalControlChannel>(comm);
}

}  // namespace roundel
