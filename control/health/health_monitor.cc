#include "control/health/health_monitor.h"

#include <limits>

#include "base/failure.h"
#include "control/agent/membership.h"
#include "control/health/shm_status_store.h"

namespace roundel {
namespace {

/// An exit notice must fit into a `SharedRankState`.
constexpr std::size_t kMaxDetailBytes = 16000;

bool is_gone_without_notice(Failure::Kind kind) {
  using enum Failure::Kind;
  return kind == died || kind == frozen || kind == unreachable;
}

}  // namespace

HealthMonitor::HealthMonitor(const Topology& topology, const Settings& settings,
                             std::function<void()> on_silent_loss, const AgentClient& agent,
                             SharedSegment& segment, TcpNetwork* network)
    : topology_(topology),
      generation_(settings.generation),
      on_silent_loss_(std::move(on_silent_loss)),
      agent_(agent),
      segment_(segment),
      network_(network),
      shm_status_store_(network == nullptr ? open_shm_status_store(segment) : nullptr) {}

bool HealthMonitor::has_left(int rank) const {
  const ChannelKey alone{.members = {rank}};
  if (segment_.holds(alone.members) && segment_.rank_state(rank).departed) return true;
  constexpr std::uint64_t kAnyRound = std::numeric_limits<std::uint64_t>::max();
  return network_ != nullptr && network_->heartbeats().find_early_exit(alone, kAnyRound);
}

void HealthMonitor::require_members(const ChannelKey& controller, std::uint64_t round) const {
  if (network_ == nullptr) return;
  if (const auto early_exit = network_->heartbeats().find_early_exit(controller, round)) {
    throw error_of(early_exit->cause);
  }
}

std::optional<ExitNotice> HealthMonitor::find_failure() const {
  const auto remote = network_ != nullptr ? network_->heartbeats().failure() : std::nullopt;
  return remote ? remote : segment_.failure();
}

std::optional<Error> HealthMonitor::find_death() const {
  const std::optional<ExitNotice> notice = find_failure();
  if (!notice || notice->cause.kind != Failure::Kind::died) return std::nullopt;
  return error_of(notice->cause);
}

std::optional<Error> HealthMonitor::known_failure() const {
  const auto notice =
      network_ != nullptr ? network_->heartbeats().failure() : segment_.announced_failure();
  if (!notice) return std::nullopt;
  return error_of(notice->cause);
}

void HealthMonitor::check_peers() {
  if (network_ != nullptr && !network_->has_heartbeats()) return;
  std::optional<ExitNotice> notice = find_failure();
  if (!notice) {
    check_job();
    return;
  }
  Failure& cause = notice->cause;
  if (on_silent_loss_ && is_gone_without_notice(cause.kind)) on_silent_loss_();
  // An elastic job skips this wait: its launcher logs the exit status, and recovery should start at
  // once.
  if (generation_ < 0 && cause.kind == Failure::Kind::died && cause.rank == notice->rank) {
    cause.detail = agent_.query_exit_reason(cause.rank).value_or("");
  }
  throw error_of(std::move(cause));
}

HostChange HealthMonitor::check_job() const {
  return generation_ < 0 ? HostChange::none : Membership::of_this_process().check(generation_);
}

void HealthMonitor::leave(std::string_view detail) {
  send_exit_notice(
      topology_.failure_of(topology_.rank, Failure::Kind::exited, std::string(detail)));
}

void HealthMonitor::leave_after(const Error& error) {
  agent_.report(error);
  if (error.failure()) {
    send_exit_notice(*error.failure());
  } else if (error.code() == ErrorCode::peer_lost) {
    send_exit_notice({.kind = Failure::Kind::absent, .detail = error.what()});
  } else {
    const auto kind =
        error.code() == ErrorCode::stalled ? Failure::Kind::stalled : Failure::Kind::failed;
    send_exit_notice(topology_.failure_of(topology_.rank, kind, error.what()));
  }
}

void HealthMonitor::send_exit_notice(Failure cause) {
  cause.detail.resize(std::min(cause.detail.size(), kMaxDetailBytes));
  ExitNotice notice{topology_.rank, std::move(cause), rounds_};
  // The network goes first, since it also forwards the notices that preceded this one.
  if (network_ != nullptr) network_->heartbeats().leave(notice);
  segment_.leave(std::move(notice));
}

}  // namespace roundel
