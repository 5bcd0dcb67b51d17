#include "collectives/cuda/nccl_startup.h"

#include "base/wire.h"
#include "collectives/cuda/agreement.h"
#include "collectives/cuda/gpu_member.h"

namespace roundel {
namespace {

/// NCCL's start-up ends on all ranks at about the same time. So once another member has reported
/// its outcome, a rank that is still waiting probably waits for one that failed.
constexpr Seconds kStragglerTime{60};

/// Polls a starting communicator until it is ready, fails or times out. It records the error
/// instead of throwing it.
class StartupPoller {
 public:
  StartupPoller(ControlChannel& control_channel, const NcclCommunicator& communicator,
                Seconds timeout, bool is_whole)
      : control_channel_(control_channel),
        communicator_(communicator),
        deadline_(after(timeout)),
        is_whole_(is_whole) {}

  auto wait() {
    return poll_until([this] { return is_over(); });
  }
  const std::optional<Error>& error() const { return error_; }
  bool timed_out() const { return !timeout_reason_.empty(); }
  const std::string& timeout_reason() const { return timeout_reason_; }

 private:
  bool is_over() {
    try {
      if (communicator_.is_idle()) return true;
    } catch (const Error& error) {
      error_ = error;
      return true;
    }
    if (control_channel_.anyone_posted() && is_whole_ && after(kStragglerTime) < deadline_) {
      deadline_ = after(kStragglerTime);
      limit_ = "a minute of the other ranks";
    }
    if (Clock::now() >= deadline_)
      timeout_reason_ = std::string("it was not done within ") + limit_;
    return timed_out();
  }

  ControlChannel& control_channel_;
  const NcclCommunicator& communicator_;
  Clock::time_point deadline_;
  bool is_whole_;
  std::optional<Error> error_;
  const char* limit_ = "ROUNDEL_START_TIMEOUT";
  std::string timeout_reason_;
};

/// Blames the network only if the cause is neither a device fault nor a lack of memory.
Error explain(const Error& error, int rank, Gpu& gpu) {
  const Device& device = gpu.open_any();
  try {
    gpu.tracker().check_health("NCCL's start");
  } catch (const Error& fault) {
    return fault;
  }
  if (std::string_view(error.what()).find("out of memory") != std::string_view::npos) {
    return make_error(
        ErrorCode::out_of_memory,
        "NCCL could not start on rank {}, whose GPU {} ({}) has only {} bytes free: {}", rank,
        device.index(), device.info().name, device.api().free_bytes(), error.what());
  }
  return make_error(ErrorCode::device, "NCCL could not start on rank {}: {}. {}", rank,
                    error.what(), describe_nccl_network(device.info(), error.what()));
}

}  // namespace

Task<NcclStart> start_nccl(Gpu& gpu, ControlChannel& control_channel, const ChannelKey& key,
                           std::span<const int> part, Seconds timeout) {
  Device& device = gpu.open_any();
  const int rank = key.members[control_channel.rank()];
  std::optional<Error> problem;
  Writer id;
  try {
    if (rank == part[0]) id.put(device.api().nccl_unique_id());
  } catch (const Error& error) {
    problem = explain(error, rank, gpu);
  }
  const Agreement ids = co_await agree(control_channel, problem, id.bytes());
  if (ids.problem) co_return NcclStart{nullptr, ids.problem};

  std::shared_ptr<NcclCommunicator> communicator;
  std::string timeout_reason;
  try {
    const auto shared = Reader(ids.statements[index_of(key.members, part[0])]).get<NcclId>();
    communicator = gpu.communicators().open(device.shared_api(), shared, index_of(part, rank),
                                            static_cast<int>(part.size()));
    StartupPoller poller(control_channel, *communicator, timeout,
                         part.size() == key.members.size());
    co_await poller.wait();
    if (!poller.error() && !poller.timed_out()) {
      // NCCL connects its peers at the first collective, and that is where a bad network shows.
      void* word = device.scratch_word();
      const NcclCall probe{NcclCall::Kind::allreduce, word, word, 1, DType::int32};
      (void)communicator->enqueue(probe, device.stream());
      co_await poller.wait();
    }
    if (poller.error()) problem = explain(poller.error().value(), rank, gpu);
    timeout_reason = poller.timeout_reason();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::peer_lost) throw;
    problem = explain(error, rank, gpu);
  }

  // A timeout is reported only if no member has a more specific error.
  Agreement outcome = co_await agree(control_channel, problem, timeout_reason);
  for (int member = 0; member < control_channel.size() && !outcome.problem; ++member) {
    if (outcome.statements[member].empty()) continue;
    outcome.problem =
        explain(Error(ErrorCode::device, outcome.statements[member]), key.members[member], gpu);
  }
  if (!outcome.problem) co_return NcclStart{communicator, std::nullopt};
  gpu.communicators().discard(communicator);
  co_return NcclStart{nullptr, outcome.problem};
}

}  // namespace roundel
