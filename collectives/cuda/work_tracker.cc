#include "collectives/cuda/work_tracker.h"

#include <algorithm>
#include <atomic>

#include "base/errors.h"

namespace roundel {
namespace {

constexpr std::size_t kFlagRing = 2 << 20;
/// A rank that waits inside NCCL has longer stall limits, so that the rank at fault reports first.
constexpr double kWaitingRankFactor = 1.5;

std::uint64_t read_mark(std::uint64_t& mark) {
  return std::atomic_ref(mark).load(std::memory_order_acquire);
}

}  // namespace

WorkTracker::WorkTracker(Device& device, const Settings& settings, const Log& log, int rank)
    : device_(device),
      settings_(settings),
      log_(log),
      rank_(rank),
      marks_(reinterpret_cast<Marks*>(device.allocate_pinned(sizeof(Marks)))),
      probe_(device.record(device.stream())) {}

Work& WorkTracker::begin(Work work) {
  if (pending_.empty()) last_progress_ = Clock::now();
  work.number = ++launched_;
  work.non_finite = claim_flags(2 * work.checked_operands);
  device_.api().mark(&marks_->begun, work.number, device_.stream());
  return pending_.emplace_back(std::move(work));
}

void WorkTracker::end(Work& work) {
  work.done = device_.record(device_.stream());
  device_.api().mark(&marks_->ended, work.number, device_.stream());
}

bool WorkTracker::is_mid_launch() const {
  return std::ranges::any_of(
      pending_, [](const Work& work) { return !work.done || work.checked_operands > 0; });
}

fusion::Flags* WorkTracker::claim_flags(std::size_t count) {
  if (count == 0) return nullptr;
  if (count > kFlagRing)
    fail(ErrorCode::unsupported, "{} tensors are too many to check", count / 2);
  if (flags_ == nullptr) {
    flags_ = reinterpret_cast<fusion::Flags*>(device_.allocate_pinned(kFlagRing * sizeof *flags_));
  }
  if (next_flag_ + count > kFlagRing) next_flag_ = 0;
  fusion::Flags* flags = flags_ + std::exchange(next_flag_, next_flag_ + count);
  std::fill_n(flags, count, fusion::Flags{});
  return flags;
}

bool WorkTracker::poll() {
  bool moved = false;
  // Reading the mark is cheap, whereas a CUDA query takes a lock that the program's launches need.
  while (busy() && pending_.front().done && read_mark(marks_->ended) >= pending_.front().number) {
    Work work = std::move(pending_.front());
    pending_.pop_front();
    last_completed_ = std::move(work.label);
    if (work.on_complete) work.on_complete(nullptr);
    moved = true;
  }
  if (moved) {
    last_progress_ = Clock::now();
    warned_ = false;
  }
  return moved;
}

void WorkTracker::check_health(const std::string& next) const {
  try {
    device_.api().has_happened(probe_.get());
  } catch (const Error& fault) {
    throw explain(fault, next);
  }
}

void WorkTracker::check_pending() {
  check_health("the next collective");
  const Work& oldest = pending_.front();
  try {
    for (const auto& communicator : oldest.communicators) communicator->is_idle();
  } catch (const Error& error) {
    fail(ErrorCode::device, "NCCL failed on rank {} during {}: {}", rank_, oldest.label,
         error.what());
  }
  watch_for_stall();
}

Error WorkTracker::explain(const Error& fault, const std::string& next) const {
  const std::uint64_t ended = read_mark(marks_->ended);
  const auto stopped = std::find_if(pending_.begin(), pending_.end(),
                                    [&](const Work& work) { return work.number > ended; });
  const std::string& completed =
      stopped == pending_.begin() ? last_completed_ : std::prev(stopped)->label;
  const std::string& affected = stopped == pending_.end() ? next : stopped->label;
  const std::string when =
      read_mark(marks_->begun) > ended
          ? fmt::format("while {} was running, in that collective or in a kernel beside it",
                        affected)
          : fmt::format("before {} began, so one of the program's own kernels caused it", affected);
  return make_error(ErrorCode::device,
                    "GPU {} of rank {} faulted {} ({}). {} Run with CUDA_LAUNCH_BLOCKING=1 or "
                    "under compute-sanitizer to find the kernel",
                    device_.index(), rank_, when, fault.what(),
                    completed.empty()
                        ? "No collective had finished yet."
                        : fmt::format("The last one that was fine was {}.", completed));
}

void WorkTracker::watch_for_stall() {
  const Work& work = pending_.front();
  const Seconds waited = Clock::now() - last_progress_;
  const bool begun = read_mark(marks_->begun) >= work.number;
  const auto exceeds = [&](Seconds limit) {
    return limit > Seconds(0) && waited > limit * (begun ? kWaitingRankFactor : 1.0);
  };
  const auto describe = [&] {
    return fmt::format("{} has stood still on GPU {} of rank {} for {:.1f} s: {}", work.label,
                       device_.index(), rank_, waited.count(),
                       begun ? "it has begun, and waits for another rank or for the network"
                             : "a kernel that this rank queued before it has not finished");
  };
  if (exceeds(settings_.stall_timeout)) {
    fail(ErrorCode::device, "{} (ROUNDEL_STALL_TIMEOUT has passed)", describe());
  }
  if (exceeds(settings_.stall_warning) && !std::exchange(warned_, true)) {
    log_(LogLevel::warning, "{}", describe());
  }
}

void WorkTracker::fail_all(const Error& error) {
  for (const Work& work : std::exchange(pending_, {})) {
    if (work.on_complete) work.on_complete(&error);
  }
}

}  // namespace roundel
