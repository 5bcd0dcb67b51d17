#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/execution/eager_path.h"
#include "runtime/execution/executor.h"
#include "runtime/negotiation/exchange.h"
#include "runtime/negotiation/ready_table.h"
#include "runtime/ops/submission_queue.h"
#include "runtime/watchdog/wait_state.h"

namespace roundel {

/// Ranks that negotiate and run operations together: a process set, or a sender and its receiver.
///
/// A team works in rounds. In each, all members exchange what they have submitted since the last,
/// and then run whatever has become ready. A member that has no operation open stays out until it
/// has one, because nothing can get ready without it. So a busy rank is never interrupted.
///
/// Teams never block, and each has its own connections, so overlapping ones cannot hold each other
/// up.
class Controller {
 public:
  Controller(const Context& context, ChannelKey key);

  const ChannelKey& key() const { return key_; }
  const std::vector<int>& members() const { return key_.members; }
  /// The two parts that any thread may use, the second only through the journal.
  SubmissionQueue& queue() { return queue_; }
  SetLog& log() { return *log_; }

  enum class Shortcut : std::uint8_t { declined, begun, finished };
  /// Takes a whole round at once for a small operation, on a rank with nothing else in flight. If
  /// the others are late or have something else to say, the round is left to `advance`.
  Shortcut try_shortcut(Operation& operation, int spins);

  /// Gets as far as it can, and says whether that was anywhere.
  bool advance();
  /// Fails every operation that the team has or will be given, and closes its connections.
  void end(const Error& error);
  /// Whether its process set has been removed.
  bool is_closed() const { return is_closed_; }
  bool has_ended() const { return !strand_; }

  bool awaits_peers() const { return is_in_round_ || ready_table_.has_own(); }
  bool needs_polling() const { return !held_.empty() || (strand_ && strand_->polled()); }
  /// When it has something to do even if nothing happens.
  Clock::time_point next_due() const {
    return is_in_round_ ? SubmissionQueue::kNever : queue_.due();
  }

  /// For the watchdog. `progress` rises whenever the team gets anywhere, if only by a byte.
  std::uint64_t progress() const;
  bool is_transferring_on_gpu() const;
  std::uint64_t rounds() const { return rounds_ != nullptr ? *rounds_ : 0; }
  Phase phase() const;
  /// Those that wait for other ranks and not for their own inputs, the oldest first.
  std::vector<Operation*> open_operations();

 private:
  Task<> run();
  bool should_start_round();
  void admit_ready_inputs();
  void begin_round(const EagerPayload* payload);
  void trace_round() const;

  const Context& context_;
  ChannelKey key_;
  std::shared_ptr<SetLog> log_;
  SubmissionQueue queue_;
  ReadyTable ready_table_;
  /// An operation moves from the queue through these three, with the ledger before the last.
  std::vector<Operation*> held_;
  std::vector<Operation*> announcing_;
  std::vector<Match> ready_;
  Writer announcements_;
  bool is_in_round_ = false;
  bool has_round_arrived_ = false;
  bool is_closed_ = false;
  std::uint64_t moves_ = 0;
  /// How many are complete. The health monitor keeps the count, for this rank's exit notice.
  std::uint64_t* rounds_ = nullptr;
  std::unique_ptr<Communicator> comm_;
  std::unique_ptr<Exchange> exchange_;
  std::unique_ptr<NanCheck> nan_check_;
  std::unique_ptr<EagerPath> eager_path_;
  std::unique_ptr<Executor> executor_;
  std::optional<Strand> strand_;
};

}  // namespace roundel
