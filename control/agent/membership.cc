#include "control/agent/membership.h"

#include <poll.h>

#include <sstream>

#include "base/errors.h"
#include "base/net/local_socket.h"
#include "base/net/socket_io.h"
#include "control/agent/agent_client.h"

namespace roundel {
namespace {

constexpr Seconds kSendTimeout{1};
constexpr std::string_view kLauncherIsGone = "the launcher is gone";

std::map<std::string, std::string> variables_in(const std::string& text, bool are_settings) {
  std::map<std::string, std::string> variables;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t sign = line.find('=');
    if (line.starts_with("ROUNDEL_") == are_settings && sign != std::string::npos) {
      variables[line.substr(0, sign)] = line.substr(sign + 1);
    }
  }
  return variables;
}

HostChange parse_host_change(std::string_view word) {
  if (word == "added") return HostChange::added;
  return word == "removed" ? HostChange::removed : HostChange::mixed;
}

}  // namespace

Membership& Membership::of_this_process() {
  static auto* const membership = new Membership;  // A runtime may shut down after the statics.
  if (membership->fork_generation_ != fork_generation()) {
    fail(ErrorCode::not_running,
         "this process was forked from a worker; only the worker itself can use Roundel");
  }
  return *membership;
}

Membership::Assignment Membership::join(const Settings& settings,
                                        const std::function<void()>& check_interrupt) {
  std::unique_lock lock(mutex_);
  if (!socket_) socket_ = connect_seqpacket(settings.launcher);
  if (!socket_) {
    fail(ErrorCode::dismissed,
         "ROUNDEL_ELASTIC is set, but no launcher answers at ROUNDEL_LAUNCHER; start an elastic "
         "job with `roundel run --min-np`");
  }
  worker_ = settings.worker;
  receive_pending();
  if (!assignment_) send(fmt::format("join {} {}\n", worker_, generation_));
  // The other workers may be an epoch away from their next commit. So the timeout restarts with
  // each packet, and expires only if the launcher is silent.
  for (Deadline deadline{after(settings.start_timeout), check_interrupt};;) {
    if (receive_pending()) deadline.time = after(settings.start_timeout);
    if (dismissal_reason_) {
      fail(ErrorCode::dismissed, "worker {} leaves the job: {}", worker_, *dismissal_reason_);
    }
    if (assignment_) return *std::exchange(assignment_, std::nullopt);
    pollfd watched{socket_.get(), POLLIN, 0};
    lock.unlock();
    const bool is_silent = poll(&watched, 1, kMaxSleep.count()) <= 0 && deadline.has_passed();
    lock.lock();
    if (is_silent) dismissal_reason_ = "the launcher has been silent for ROUNDEL_START_TIMEOUT";
  }
}

void Membership::report(int rank, const Error& error) {
  // Reported as a lost peer whatever the cause, since this worker is going to try again.
  const Error as_loss(ErrorCode::peer_lost, error.what(), error.failure());
  const std::scoped_lock lock(mutex_);
  send(report_packet(rank, as_loss));
}

void Membership::confirm_state(std::int64_t commits) {
  const std::scoped_lock lock(mutex_);
  send(fmt::format("synced {} {}\n", worker_, commits));
}

std::map<std::string, std::string> Membership::other_variables() {
  const std::scoped_lock lock(mutex_);
  return other_variables_;
}

HostChange Membership::check(int generation) {
  const std::scoped_lock lock(mutex_);
  receive_pending();
  if (dismissal_reason_) {
    fail(ErrorCode::peer_lost, "a worker is out of the job: {}", *dismissal_reason_);
  }
  if (end_reason_ || generation != generation_) {
    fail(ErrorCode::peer_lost, "generation {} of the job is over: {}", generation,
         end_reason_.value_or("another has begun"));
  }
  return change_;
}

// A failed send is ignored. It shows up as a closed connection, after any packets that explain it.
void Membership::send(const std::string& packet) {
  if (dismissal_reason_) return;
  send_bytes(socket_.descriptor(), packet.substr(0, kMaxPacketBytes),
             {after(kSendTimeout), nullptr});
}

bool Membership::receive_pending() {
  bool has_received = false;
  for (pollfd watched{socket_.get(), POLLIN, 0}; !dismissal_reason_ && poll(&watched, 1, 0) > 0;) {
    std::string packet;
    if (!receive_more(socket_.descriptor(), packet, kMaxPacketBytes)) {
      dismissal_reason_ = kLauncherIsGone;
    }
    handle_packet(packet);
    has_received = true;
  }
  return has_received;
}

void Membership::handle_packet(std::string_view packet) {
  const AgentPacket decoded = AgentPacket::decode(packet);
  const auto& [kind, words, text] = decoded;
  const int generation = decoded.number(0);
  if (kind == "dismissed") {
    dismissal_reason_ = text.empty() ? "the launcher has dismissed it" : text;
  } else if (kind == "assign" && generation > generation_) {
    generation_ = generation;
    assignment_ = {generation, variables_in(text, true)};
    other_variables_ = variables_in(text, false);
    change_ = HostChange::none;
    end_reason_.reset();
  } else if (kind == "abort" && generation == generation_) {
    end_reason_ = text.empty() ? "a member was lost" : text;
  } else if (kind == "change" && generation == generation_) {
    const HostChange change = parse_host_change(words[1]);
    change_ = change_ == HostChange::none || change_ == change ? change : HostChange::mixed;
  }
}

}  // namespace roundel
