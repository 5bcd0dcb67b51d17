#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collectives/communicator.h"
#include "collectives/hierarchical/eager_sum.h"
#include "runtime/negotiation/announcement.h"
#include "runtime/ops/operation.h"

namespace roundel {

/// What a member sends along with a lone announcement.
struct EagerPayload {
  const Request* request = nullptr;
  std::string_view row_counts{};
  /// Its input, less the part in between that no other member reads.
  std::span<const std::byte> head{};
  std::span<const std::byte> tail{};
};

/// Carries a round's announcements to all members of a team.
///
/// The members of a host read each other's. Between hosts only a `Digest` travels, and the inputs
/// of a small allreduce are reduced on the way, so no message grows with the job.
class Exchange {
 public:
  explicit Exchange(Communicator& comm) : comm_(comm), local_(comm.local()) {}

  /// The announcements, and the rider if there is one, must last through the round.
  void post(std::string_view announcements, const EagerPayload* payload);
  Task<> complete();

  /// In place of `complete`, on one host: whether all members post this same announcement, with
  /// a rider, within that many spins.
  bool is_unanimous_within(int spins);

  /// All of these last until the next post.
  std::span<const Statement> statements() const { return statements_; }
  bool has_all_payloads() const { return has_all_payloads_; }
  /// On one host, what those hold.
  std::string_view row_counts(int seat) const;
  const std::byte* input(int seat) const;
  /// Across hosts, what their inputs were reduced to.
  std::span<const std::byte> result() const { return std::as_bytes(std::span(result_)); }

 private:
  void state_for_one_host();
  Task<> consult_other_hosts();
  std::string report_of_host() const;
  std::string merge_reports(std::string_view lower, std::string_view upper) const;

  Communicator& comm_;
  Channel& local_;
  std::string_view own_;
  const EagerPayload* payload_ = nullptr;
  bool has_all_payloads_ = false;
  /// The announcements on this host, by seat, and their memory if they took several steps.
  std::vector<std::string_view> by_seat_ = std::vector<std::string_view>(local_.size());
  std::vector<std::string> oversized_;
  std::optional<EagerSum> riding_;
  /// The digest and the total of all hosts.
  std::string report_;
  std::string result_;
  std::vector<Statement> statements_;
};

}  // namespace roundel
