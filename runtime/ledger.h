#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "runtime/signature_cache.h"

namespace roundel {

/// Works out which operations are ready on all members of a process set.
///
/// Every member keeps one and enters everyone's announcements in the same order. So all reach the
/// same verdicts, and nobody has to send one.
class Ledger {
 public:
  Ledger(std::span<const int> members, int self, std::size_t cache_capacity);

  /// Writes this member's announcements for a round, before any of that round's are entered.
  void announce(std::span<Operation* const> operations, Writer& out);
  /// Takes each member's announcements in turn, which must last until the final member's are in.
  /// Then it appends what they complete to `ready`, whose signatures last until the next
  /// `announce`. This member's operations are taken from `local`.
  void enter(int member, std::string_view announcements, std::span<Operation*> local,
             std::vector<Match>& ready);

  /// In place of `enter`, for a round in which every member made this same single announcement.
  /// Returns whether that makes it ready with nothing left to record; if not, enter the round.
  bool settle_unanimous(std::string_view announcement);

  /// This member's operations that are not ready, in the order of their first announcements.
  std::vector<Operation*> own();
  /// Removes and returns them.
  std::vector<Operation*> withdraw_own();
  /// Whether this member waits for the others' announcements.
  bool has_own() const { return own_count_ > 0; }
  /// The number that the next new match gets.
  std::uint64_t next_number() const { return next_number_; }

 private:
  /// Settles the known tensors with which all members' announcements begin, and counts them.
  std::size_t enter_common_start(std::span<Operation*> local, std::vector<Match>& ready);
  void enter_rest(int member, std::string_view announcements, std::span<Operation*> local,
                  std::vector<Match>& ready);
  /// The signature, if every member announcing this id makes it ready with nothing to record.
  const Signature* ready_if_unanimous(std::uint32_t id);
  void enter_one(int member, const SignatureCache::Entry& entry, Operation* local,
                 std::vector<Match>& ready);
  void enter_join(int member, const Signature& signature, Operation* local,
                  std::vector<Match>& ready);
  void compare(Match& match, int member, const Signature& signature) const;
  /// Moves the matches that have become ready from the front of a queue.
  void release(NameQueue& queue, std::vector<Match>& ready);
  void check_absences(Match& match) const;
  std::vector<Match*> own_matches();

  std::span<const int> members_;
  int self_;
  SignatureCache cache_;
  Writer scratch_;
  /// This round's announcements, by member.
  std::vector<std::string_view> round_;
  std::uint64_t next_number_ = 0;
  /// In ascending order.
  std::vector<int> joined_;
  int own_count_ = 0;
  Operation* own_join_ = nullptr;
};

}  // namespace roundel
