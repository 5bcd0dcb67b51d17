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

/// Observes a rank's operations, and feeds the flight recorder, the timeline and the counters. It
/// never affects how an operation runs, except that a timeline turns the fast path off.
class Diagnostics {
 public:
  /// A scope in which a thread of the program counts as blocked on the operation.
  class Blocked {
   public:
    Blocked(Diagnostics& diagnostics, const Operation& operation);
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked();

   private:
    Diagnostics& diagnostics_;
    const Operation& operation_;
    Clock::time_point since_;
  };

  explicit Diagnostics(DiagnosticsContext context);
  Diagnostics(const Diagnostics&) = delete;
  Diagnostics& operator=(const Diagnostics&) = delete;
  ~Diagnostics();

  std::shared_ptr<SetRecord> add_set(const ChannelKey& key) { return recorder_.add_set(key); }

  // The next six are called in this order during an operation's life.
  void note_submitted(Operation& operation, SetRecord& set, bool is_blocking);
  /// A round has begun, with these operations in this rank's announcement.
  void note_announced(SetRecord& set, std::span<Operation* const> operations);
  /// The round's last message arrived at `arrival`. `waits_on` says that some of this rank's
  /// operations are still unmatched.
  void note_matched(SetRecord& set, std::span<const Match> ready, Clock::time_point arrival,
                    bool waits_on);
  /// A batch of ready operations starts its transfer.
  void begin_transfer(std::span<const Match> batch);
  /// The transfer is complete, or has been enqueued on the GPU's stream.
  void end_transfer(std::span<const Match> batch);
  void note_finished(std::span<Operation* const> operations);

  /// Between rounds: whether this rank has announced operations that other members have not.
  void note_awaits_peers(SetRecord& set, bool awaits) { recorder_.set_awaits_peers(set, awaits); }
  /// See `Runtime::count_step`.
  void count_step(const void* optimizer);

  /// The time of the kernel's last tick, at most a few milliseconds ago. It is five times faster to
  /// read.
  static Clock::time_point coarse_time() {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return Clock::time_point(std::chrono::seconds(time.tv_sec) +
                             std::chrono::nanoseconds(time.tv_nsec));
  }
  /// A timeline needs the times of each phase, which the fast path does not record.
  bool allows_fast_path() const { return !trace_buffer_.is_running(); }
  /// Replaces all six calls for an operation that completed on the fast path.
  void note_fast_path(Operation& operation, SetRecord& set, Clock::time_point now) {
    recorder_.record_fast_path(operation, set, now);
  }
  /// The same for an operation that has already had its `note_submitted`.
  void note_finished_on_fast_path(Operation& operation, SetRecord& set) {
    recorder_.close_fast_path(operation, set, coarse_time());
  }

  /// Dumps the flight recorder because the job has failed. Returns a sentence that says where the
  /// dump is, or an empty string. `is_own` is false for an error that no operation on this rank has
  /// hit; a later error that `is_own` replaces it.
  std::string note_failure(const Error& error, bool is_own = true);
  /// Sends that sentence to the log and to the launcher's summary.
  void announce(const std::string& record) const;
  /// After the engine has shut down: dumps if the last operation failed, and ends the timeline.
  void close();

  Stats stats() const { return recorder_.stats(); }
  std::string dump(const std::string& folder) const { return dumper_.dump(folder); }
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline();

 private:
  Clock::time_point time_to_record() const {
    return trace_buffer_.is_running() ? Clock::now() : coarse_time();
  }

  /// Returns a sentence on where the dump is, or why there is none.
  std::string try_to_dump() const;

  DiagnosticsContext context_;
  Recorder recorder_;
  TraceBuffer trace_buffer_;
  Dumper dumper_;
  std::atomic<bool> has_failed_ = false;
  std::mutex debug_server_mutex_;
  /// Null after `close`.
  std::unique_ptr<DebugServer> debug_server_;
};

}  // namespace roundel
