#include "control/agent/membership.h"

#include <poll.h>

#include <sstream>

#include "base/errors.h"
#include "base/net/local_socket.h"
#include "base/net/socket_io.h"
#include "control/agent/agent_client.h"

namespace roundel {
namespace {

constexpr Seconds kTimeToBeHeard{1};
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

HostChange change_called(std::string_view word) {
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

Membership::Ticket Membership::seek(const Settings& settings,
                                    const std::function<void()>& check_interrupt) {
  std::unique_lock lock(mutex_);
  if (!socket_) socket_ = connect_for_packets(settings.launcher);
  if (!socket_) {
    fail(ErrorCode::dismissed,
         "ROUNDEL_ELASTIC is set, but no launcher answers at ROUNDEL_LAUNCHER; start an elastic "
         "job with `roundel run --min-np`");
  }
  worker_ = settings.worker;
  listen();
  if (!ticket_) say(fmt::format("seek {} {}\n", worker_, generation_));
  // The others may be an epoch away from their next commit, so only silence counts.
  for (Deadline deadline{after(settings.start_timeout), check_interrupt};;) {
    if (listen()) deadline.time = after(settings.start_timeout);
    if (dismissal_) {
      fail(ErrorCode::dismissed, "worker {} leaves the job: {}", worker_, *dismissal_);
    }
    if (ticket_) return *std::exchange(ticket_, std::nullopt);
    pollfd watched{socket_.get(), POLLIN, 0};
    lock.unlock();
    const bool is_silent = poll(&watched, 1, kLongestSleep.count()) <= 0 && deadline.has_passed();
    lock.lock();
    if (is_silent) dismissal_ = "the launcher has been silent for ROUNDEL_START_TIMEOUT";
  }
}

void Membership::report(int rank, const Error& error) {
  // Whatever the cause, this worker is going to try again.
  const Error as_loss(ErrorCode::peer_lost, error.what(), error.failure());
  const std::scoped_lock lock(mutex_);
  say(report_packet(rank, as_loss));
}

void Membership::confirm_state(std::int64_t commits) {
  const std::scoped_lock lock(mutex_);
  say(fmt::format("synced {} {}\n", worker_, commits));
}

std::map<std::string, std::string> Membership::foreign_variables() {
  const std::scoped_lock lock(mutex_);
  return foreign_variables_;
}

HostChange Membership::check(int generation) {
  const std::scoped_lock lock(mutex_);
  listen();
  if (dismissal_) fail(ErrorCode::peer_lost, "a worker is out of the job: {}", *dismissal_);
  if (voided_ || generation != generation_) {
    fail(ErrorCode::peer_lost, "generation {} of the job is over: {}", generation,
         voided_.value_or("another has begun"));
  }
  return change_;
}

// A failure shows as the end of the connection, after the packets that may explain it.
void Membership::say(const std::string& packet) {
  if (dismissal_) return;
  send_bytes(socket_.descriptor(), packet.substr(0, kLongestPacket),
             {after(kTimeToBeHeard), nullptr});
}

bool Membership::listen() {
  bool has_heard = false;
  for (pollfd watched{socket_.get(), POLLIN, 0}; !dismissal_ && poll(&watched, 1, 0) > 0;) {
    std::string packet;
    if (!receive_more(socket_.descriptor(), packet, kLongestPacket)) dismissal_ = kLauncherIsGone;
    hear(packet);
    has_heard = true;
  }
  return has_heard;
}

void Membership::hear(std::string_view packet) {
  const AgentPacket decoded = AgentPacket::decode(packet);
  const auto& [kind, words, text] = decoded;
  const int generation = decoded.number(0);
  if (kind == "dismissed") {
    dismissal_ = text.empty() ? "the launcher has dismissed it" : text;
  } else if (kind == "seat" && generation > generation_) {
    generation_ = generation;
    ticket_ = {generation, variables_in(text, true)};
    foreign_variables_ = variables_in(text, false);
    change_ = HostChange::none;
    voided_.reset();
  } else if (kind == "void" && generation == generation_) {
    voided_ = text.empty() ? "a member was lost" : text;
  } else if (kind == "change" && generation == generation_) {
    const HostChange change = change_called(words[1]);
    change_ = change_ == HostChange::none || change_ == change ? change : HostChange::mixed;
  }
}

}  // namespace roundel
