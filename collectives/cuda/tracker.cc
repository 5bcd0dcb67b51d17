#include "collectives/cuda/tracker.h"

#include <algorithm>
#include <atomic>

#include "base/errors.h"

namespace roundel {
namespace {

constexpr std::size_t kFlagRing = 2 << 20;
/// A rank that waits inside NCCL gives the one that it waits for time to name itself.
constexpr double kBystanderPatience = 1.5;

std::uint64_t read_mark(std::uint64_t& mark) {
  return std::atomic_ref(mark).load(std::memory_order_acquire);
}

}  // namespace

Tracker::Tracker(Device& device, const Settings& settings, const Log& log, int rank)
    : device_(device),
      settings_(settings),
      log_(log),
      rank_(rank),
      marks_(reinterpret_cast<Marks*>(device.allocate_pinned(sizeof(Marks)))),
      probe_(device.record(device.stream())) {}

Work& Tracker::begin(Work flight) {
  if (flights_.empty()) last_movement_ = Clock::now();
  flight.number = ++launched_;
  flight.non_finite = claim_flags(2 * flight.checked_operands);
  device_.api().mark(&marks_->begun, flight.number, device_.stream());
  return flights_.emplace_back(std::move(flight));
}

void Tracker::end(Work& flight) {
  flight.done = device_.record(device_.stream());
  device_.api().mark(&marks_->ended, flight.number, device_.stream());
}

bool Tracker::is_mid_launch() const {
  return std::ranges::any_of(
      flights_, [](const Work& flight) { return !flight.done || flight.checked_operands > 0; });
}

fusion::Flags* Tracker::claim_flags(std::size_t count) {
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

bool Tracker::poll() {
  bool moved = false;
  // Reading the mark is free, whereas asking CUDA takes a lock that the program's launches need.
  while (busy() && flights_.front().done && read_mark(marks_->ended) >= flights_.front().number) {
    Work flight = std::move(flights_.front());
    flights_.pop_front();
    last_fine_ = std::move(flight.label);
    if (flight.landed) flight.landed(nullptr);
    moved = true;
  }
  if (moved) {
    last_movement_ = Clock::now();
    warned_ = false;
  }
  return moved;
}

void Tracker::check_health(const std::string& next) const {
  try {
    device_.api().has_happened(probe_.get());
  } catch (const Error& fault) {
    throw explain(fault, next);
  }
}

void Tracker::check_flights() {
  check_health("the next collective");
  const Work& oldest = flights_.front();
  try {
    for (const auto& communicator : oldest.communicators) communicator->is_idle();
  } catch (const Error& error) {
    fail(ErrorCode::device, "NCCL failed on rank {} during {}: {}", rank_, oldest.label,
         error.what());
  }
  watch_for_stall();
}

Error Tracker::explain(const Error& fault, const std::string& next) const {
  const std::uint64_t ended = read_mark(marks_->ended);
  const auto stopped = std::find_if(flights_.begin(), flights_.end(),
                                    [&](const Work& flight) { return flight.number > ended; });
  const std::string& fine = stopped == flights_.begin() ? last_fine_ : std::prev(stopped)->label;
  const std::string& victim = stopped == flights_.end() ? next : stopped->label;
  const std::string when =
      read_mark(marks_->begun) > ended
          ? fmt::format("while {} was running, in that collective or in a kernel beside it", victim)
          : fmt::format("before {} began, so one of the program's own kernels caused it", victim);
  return make_error(ErrorCode::device,
                    "GPU {} of rank {} faulted {} ({}). {} Run with CUDA_LAUNCH_BLOCKING=1 or "
                    "under compute-sanitizer to find the kernel",
                    device_.index(), rank_, when, fault.what(),
                    fine.empty() ? "No collective had finished yet."
                                 : fmt::format("The last one that was fine was {}.", fine));
}

void Tracker::watch_for_stall() {
  const Work& flight = flights_.front();
  const Seconds waited = Clock::now() - last_movement_;
  const bool begun = read_mark(marks_->begun) >= flight.number;
  const auto exceeds = [&](Seconds limit) {
    return limit > Seconds(0) && waited > limit * (begun ? kBystanderPatience : 1.0);
  };
  const auto describe = [&] {
    return fmt::format("{} has stood still on GPU {} of rank {} for {:.1f} s: {}", flight.label,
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

void Tracker::fail_all(const Error& error) {
  for (const Work& flight : std::exchange(flights_, {})) {
    if (flight.landed) flight.landed(&error);
  }
}

}  // namespace roundel
