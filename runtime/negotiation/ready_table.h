#pragma once

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/negotiation/announcement.h"
#include "runtime/negotiation/signature_cache.h"

namespace roundel {

/// Works out which operations are ready on all members of a process set.
///
/// Every member keeps one and enters the same statements. So all reach the same verdicts, and
/// nobody has to send one. It counts announcers, and knows by name only those that have joined.
class ReadyTable {
 public:
  ReadyTable(std::span<const int> members, int self, std::size_t cache_capacity)
      : members_(members), self_(self), cache_(cache_capacity) {}

  /// Writes this member's announcements for a round.
  void announce(std::span<Operation* const> operations, Writer& out);
  /// Takes what all members have announced in that round, and fills `ready` with what it completes,
  /// the oldest first. Those signatures last until the next `announce`. This member's operations
  /// are taken from `local`.
  void enter(std::span<const Statement> statements, std::span<Operation*> local,
             std::vector<Match>& ready);

  /// In place of `enter`, for a round in which every member made the same single announcement.
  /// Returns its signature if it is ready with nothing left to record; if not, enter the round.
  const Signature* settle_unanimous() { return settle(announced_[0]); }

  /// This member's operations that are not ready, in the order of their first announcements.
  std::vector<Operation*> own();
  /// Removes and returns them.
  std::vector<Operation*> withdraw_own();
  /// Whether this member waits for the others' announcements.
  bool has_own() const { return own_count_ > 0; }
  /// The number that the next new match gets.
  std::uint64_t next_number() const { return next_number_; }

 private:
  /// One of this member's announcements in the current round.
  struct Own {
    std::uint32_t id;
    std::uint64_t use;
    /// Null for a join.
    NameQueue* queue;
  };

  void write_reminder(Writer& out);
  /// Settles the known tensors with which both this member's announcements and a statement of all
  /// begin, takes them off that statement, and counts them. It only saves work.
  std::size_t settle_start(std::string_view& unanimous, std::span<Operation*> local,
                           std::vector<Match>& ready);
  /// For what every member has announced: its signature, if it is ready with nothing to record.
  const Signature* settle(const Own& own);
  void enter_one(const Announcement& announcement, const Statement& statement);
  void enter_reminder(int member, std::string_view reminder);
  void enter_note(int member, std::string_view note);
  void deliver_notes(std::span<const Match> ready);
  void attach(const Own& own, Operation* operation);
  void compare(Match& match, int member, const Signature& signature) const;
  /// Moves the matches that have become ready from the front of a queue.
  void release(NameQueue& queue, std::vector<Match>& ready);
  void check_absences(Match& match) const;
  std::vector<Match*> own_matches();

  std::span<const int> members_;
  int self_;
  SignatureCache cache_;
  Writer scratch_;
  std::vector<Own> announced_;
  /// The queues in which this round may have completed a match.
  std::vector<NameQueue*> touched_;
  /// By the name of the barrier that they came with, until it is ready.
  std::map<std::string, std::vector<Notes::Note>> notes_;
  std::uint64_t next_number_ = 0;
  /// In ascending order.
  std::vector<int> joined_;
  /// The latest of them, and what it announced.
  int last_joined_ = 0;
  const Signature* join_signature_ = nullptr;
  int own_count_ = 0;
  Operation* own_join_ = nullptr;
};

}  // namespace roundel
