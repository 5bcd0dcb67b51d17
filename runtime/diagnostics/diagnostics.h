#pragma once

#include <atomic>
#include <ctime>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "runtime/diagnostics/context.h"
#include "runtime/diagnostics/dump.h"
#include "runtime/diagnostics/recorder.h"
#include "runtime/diagnostics/trace_buffer.h"
#include "runtime/negotiation/match.h"

namespace roundel {

class DebugServer;

/// Observes a rank's operations, for the flight recorder, the timeline and the counters.
class Diagnostics {
 public:
  /// While it lives, a thread of the program counts as waiting for the operation.
  class Blocked {
   public:
    Blocked(Diagnostics& diagnostics, const Operation& operation);
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked();

   private:
    Diagnostics& diagnostics_;
    Clock::time_point since_;
  };

  explicit Diagnostics(DiagnosticsContext context);
  Diagnostics(const Diagnostics&) = delete;
  Diagnostics& operator=(const Diagnostics&) = delete;
  ~Diagnostics();

  std::shared_ptr<SetLog> add_set(const ChannelKey& key) { return recorder_.add_set(key); }

  // An operation's way, in order.
  void note_submitted(Operation& operation, SetLog& set, bool is_blocking);
  /// A round has begun, with these operations in this rank's announcement.
  void note_announced(SetLog& set, std::span<Operation* const> operations);
  /// Its last message had come by `arrival`. `waits_on` says that others are still unmatched.
  void note_matched(SetLog& set, std::span<const Match> ready, Clock::time_point arrival,
                    bool waits_on);
  /// A batch of ready operations begins to move.
  void begin_transfer(std::span<const Match> batch);
  /// It is complete, or on the GPU's stream.
  void end_transfer(std::span<const Match> batch);
  void note_finished(std::span<Operation* const> operations);

  /// A timeline needs the phases that a shortcut leaves out.
  bool allows_shortcuts() const { return !trace_buffer_.is_running(); }
  /// All of the above, for an operation that has ended by a shortcut.
  void note_shortcut(Operation& operation, SetLog& set) {
    recorder_.record_whole(operation, set, rough_time());
  }

  /// The job has failed. Returns a sentence on where the record is, or nothing.
  /// An error that no operation here has met is not `is_own`, and gives way to one that is.
  std::string note_failure(const Error& error, bool is_own = true);
  /// Gives that sentence to the log and to the launcher's summary.
  void announce(const std::string& record) const;
  /// After the engine has shut down: dumps if the last operation failed, and ends the timeline.
  void close();

  Stats stats() const { return recorder_.stats(); }
  std::string dump(const std::string& folder) const { return dumper_.dump(folder); }
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline();

 private:
  /// As of the kernel's last tick, a few milliseconds ago at most. It takes a fifth of the time.
  static Clock::time_point rough_time() {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return Clock::time_point(std::chrono::seconds(time.tv_sec) +
                             std::chrono::nanoseconds(time.tv_nsec));
  }
  Clock::time_point time_to_record() const {
    return trace_buffer_.is_running() ? Clock::now() : rough_time();
  }

  /// Returns a sentence on where the dump is, or why there is none.
  std::string try_to_dump() const;

  DiagnosticsContext context_;
  Recorder recorder_;
  TraceBuffer trace_buffer_;
  Dumper dumper_;
  std::atomic<bool> has_failed_ = false;
  std::mutex debug_server_mutex_;
  /// Null once the journal is closed.
  std::unique_ptr<DebugServer> debug_server_;
};

}  // namespace roundel
