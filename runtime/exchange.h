#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collectives/group.h"
#include "collectives/hosts/riding_total.h"
#include "runtime/announcement.h"
#include "runtime/operation.h"

namespace roundel {

/// Carries a round's announcements to all members of a team.
///
/// The members of a host read each other's. Between hosts only a `Digest` travels, and the inputs
/// of a small allreduce are reduced on the way, so no message grows with the job.
class Exchange {
 public:
  explicit Exchange(Group& group) : group_(group), local_(group.local()) {}

  /// The announcements must last through the round. The input of `rider`, if any, goes with them.
  void post(std::string_view announcements, const Operation* rider);
  Task<> complete();

  /// In place of `complete`, on one host: whether all members post this same announcement, with
  /// their inputs, within that many spins.
  bool is_unanimous_within(int spins);

  /// These three last until the next post.
  std::span<const Statement> statements() const { return statements_; }
  /// Whether every member's input came along.
  bool has_all_inputs() const { return has_all_inputs_; }
  /// Across hosts, what those were reduced to. On one host, they end the members' messages.
  std::span<const std::byte> result() const { return std::as_bytes(std::span(result_)); }

 private:
  void state_for_one_host();
  Task<> consult_other_hosts();
  std::string report_of_host() const;
  std::string merge_reports(std::string_view lower, std::string_view upper) const;

  Group& group_;
  Channel& local_;
  std::string_view own_;
  const Operation* rider_ = nullptr;
  bool has_all_inputs_ = false;
  /// The announcements on this host, by seat, and their memory if they took several steps.
  std::vector<std::string_view> by_seat_ = std::vector<std::string_view>(local_.size());
  std::vector<std::string> oversized_;
  std::optional<RidingTotal> riding_;
  /// The digest and the total of all hosts.
  std::string report_;
  std::string result_;
  std::vector<Statement> statements_;
};

}  // namespace roundel
