#include "collectives/cuda/nccl_startup.h"

#include "collectives/cuda/agreement.h"
#include "collectives/cuda/roster.h"

namespace roundel {
namespace {

/// NCCL's start ends on all ranks at about one time. So once another member has given its verdict,
/// a rank that is still waiting is probably waiting for one that failed.
constexpr Seconds kStragglerTime{10};

/// Polls a communicator without throwing its error, and gives up in time.
class Attempt {
 public:
  Attempt(Channel& channel, const Communicator& communicator, Seconds timeout, bool is_whole)
      : channel_(channel),
        communicator_(communicator),
        deadline_(after(timeout)),
        is_whole_(is_whole) {}

  auto settle() {
    return poll_until([this] { return is_over(); });
  }
  const std::optional<Error>& error() const { return error_; }
  bool timed_out() const { return timed_out_; }

 private:
  bool is_over() {
    try {
      if (communicator_.is_idle()) return true;
    } catch (const Error& error) {
      error_ = error;
      return true;
    }
    if (channel_.anyone_posted() && is_whole_)
      deadline_ = std::min(deadline_, after(kStragglerTime));
    timed_out_ = Clock::now() >= deadline_;
    return timed_out_;
  }

  Channel& channel_;
  const Communicator& communicator_;
  Clock::time_point deadline_;
  bool is_whole_;
  std::optional<Error> error_;
  bool timed_out_ = false;
};

Error explain(const Error& error, int rank, const Device& device) {
  return make_error(ErrorCode::device, "NCCL could not start on rank {}: {}. {}", rank,
                    error.what(), describe_nccl_network(device.info(), error.what()));
}

}  // namespace

Task<NcclStart> start_nccl(Gpu& gpu, Channel& channel, const ChannelKey& key,
                           std::span<const int> part, Seconds timeout) {
  Device& device = gpu.open_any();
  const int rank = key.members[channel.rank()];
  std::optional<Error> problem;
  Writer id;
  try {
    if (rank == part[0]) id.put(device.api().nccl_unique_id());
  } catch (const Error& error) {
    problem = explain(error, rank, device);
  }
  const Agreement ids = co_await agree(channel, problem, id.bytes());
  if (ids.problem) co_return NcclStart{nullptr, ids.problem};

  std::shared_ptr<Communicator> communicator;
  bool timed_out = false;
  try {
    const auto shared = Reader(ids.statements[index_of(key.members, part[0])]).get<NcclId>();
    communicator = gpu.communicators().open(device.shared_api(), shared, index_of(part, rank),
                                            static_cast<int>(part.size()));
    Attempt attempt(channel, *communicator, timeout, part.size() == key.members.size());
    co_await attempt.settle();
    if (!attempt.error() && !attempt.timed_out()) {
      // NCCL connects its peers at the first collective, and that is where a bad network shows.
      void* word = device.scratch_word();
      const NcclCall probe{NcclCall::Kind::allreduce, word, word, 1, DType::int32};
      (void)communicator->enqueue(probe, device.stream());
      co_await attempt.settle();
    }
    if (attempt.error()) problem = explain(attempt.error().value(), rank, device);
    timed_out = attempt.timed_out();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::peer_lost) throw;
    problem = explain(error, rank, device);
  }

  // A timeout is the cause only if nobody has a better one.
  Agreement verdict = co_await agree(channel, problem, std::string(timed_out ? 1 : 0, '!'));
  for (int member = 0; member < channel.size() && !verdict.problem; ++member) {
    if (verdict.statements[member].empty()) continue;
    verdict.problem =
        explain(Error(ErrorCode::device, "it was not done within ROUNDEL_START_TIMEOUT"),
                key.members[member], device);
  }
  if (!verdict.problem) co_return NcclStart{communicator, std::nullopt};
  gpu.communicators().discard(communicator);
  co_return NcclStart{nullptr, verdict.problem};
}

}  // namespace roundel
