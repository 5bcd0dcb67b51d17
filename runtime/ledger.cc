#include "runtime/ledger.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/validation.h"
#include "transports/channel.h"

namespace roundel {
namespace {

/// In place of an id: the whole signature follows.
constexpr std::uint32_t kSpelledOut = 0xffffffff;

/// A joined rank can add nothing to a reduction or a gather, but it cannot take a result that
/// only it would get, and would miss a broadcast that the others count on.
bool allows_absence(const Signature& signature) {
  switch (signature.collective) {
    case Collective::allreduce:
    case Collective::allgather:
    case Collective::reduce:
    case Collective::gather: return true;
    case Collective::barrier: return signature.control == Control::none;
    default: return false;
  }
}

}  // namespace

Ledger::Ledger(std::span<const int> members, int self, std::size_t cache_capacity)
    : members_(members), self_(self), cache_(cache_capacity), round_(members.size()) {}

void Ledger::announce(std::span<Operation* const> operations, Writer& out) {
  cache_.sweep();
  for (const Operation* operation : operations) {
    scratch_.clear();
    Signature::encode(*operation, members_[self_], scratch_);
    const std::optional<std::uint32_t> id = cache_.find(scratch_.view());
    out.put(id.value_or(kSpelledOut));
    if (!id) out.put_text(scratch_.view());
  }
}

void Ledger::enter(int member, std::string_view announcements, std::span<Operation*> local,
                   std::vector<Match>& ready) {
  round_[member] = announcements;
  if (member + 1 < std::ssize(round_)) return;
  const std::size_t settled = enter_common_start(local, ready);
  for (int each = 0; each <= member; ++each) {
    enter_rest(each, round_[each].substr(settled * sizeof kSpelledOut), local.subspan(settled),
               ready);
  }
}

// Ranks mostly submit the same tensors in the same order, and then one pass serves for them all.
std::size_t Ledger::enter_common_start(std::span<Operation*> local, std::vector<Match>& ready) {
  std::string_view common = round_[0];
  for (const std::string_view other : round_) {
    if (other.starts_with(common)) continue;
    common = {common.begin(), std::ranges::mismatch(common, other).in1};
  }
  Reader reader(common);
  std::size_t count = 0;
  for (; count < common.size() / sizeof kSpelledOut; ++count) {
    const Signature* signature = ready_if_unanimous(reader.get<std::uint32_t>());
    if (signature == nullptr) break;
    Match& match = ready.emplace_back();
    match.signature = signature;
    match.announcers = static_cast<int>(members_.size());
    match.number = next_number_++;
    match.local = std::exchange(local[count], nullptr);
  }
  return count;
}

void Ledger::enter_rest(int member, std::string_view announcements, std::span<Operation*> local,
                        std::vector<Match>& ready) {
  std::size_t index = 0;
  for (Reader reader(announcements); !reader.done(); ++index) {
    const auto id = reader.get<std::uint32_t>();
    const auto& entry = id == kSpelledOut ? cache_.learn(reader.get_text()) : cache_.recall(id);
    Operation* operation = member == self_ ? std::exchange(local[index], nullptr) : nullptr;
    if (operation != nullptr) ++own_count_;
    if (entry.signature.control == Control::join) {
      enter_join(member, entry.signature, operation, ready);
    } else {
      enter_one(member, entry, operation, ready);
    }
  }
}

bool Ledger::settle_unanimous(std::string_view announcement) {
  return ready_if_unanimous(Reader(announcement).get<std::uint32_t>()) != nullptr;
}

const Signature* Ledger::ready_if_unanimous(std::uint32_t id) {
  if (id == kSpelledOut || !joined_.empty()) return nullptr;
  const SignatureCache::Entry& entry = cache_.recall(id);
  const bool is_plain = entry.signature.control == Control::none;
  return is_plain && entry.queue->empty() ? &entry.signature : nullptr;
}

void Ledger::enter_one(int member, const SignatureCache::Entry& entry, Operation* local,
                       std::vector<Match>& ready) {
  NameQueue& queue = *entry.queue;
  queue.uses_by_member.resize(members_.size());
  // A member that had joined skips the uses that ran without it.
  const std::uint64_t use = std::max(queue.uses_by_member[member], queue.begin);
  queue.uses_by_member[member] = use + 1;
  if (use == queue.end) {
    queue.matches.push_back(
        {.signature = &entry.signature, .first_member = member, .number = next_number_++});
    ++queue.end;
  }
  Match& match = queue.at(use);
  ++match.announcers;
  if (local != nullptr) match.local = local;
  if (match.signature != &entry.signature) compare(match, member, entry.signature);
  release(queue, ready);
}

void Ledger::compare(Match& match, int member, const Signature& signature) const {
  match.same_layout = false;
  if (!match.refusal.empty()) return;
  match.refusal =
      find_disagreement(*match.signature, members_[match.first_member], signature, members_[member])
          .value_or("");
}

void Ledger::release(NameQueue& queue, std::vector<Match>& ready) {
  for (; !queue.empty(); ++queue.begin) {
    Match& match = queue.at(queue.begin);
    match.absent.clear();
    for (const int member : joined_) {
      if (queue.uses_by_member[member] <= queue.begin) match.absent.push_back(member);
    }
    if (match.announcers + match.absent.size() < members_.size()) break;
    if (!match.absent.empty()) check_absences(match);
    if (match.local != nullptr) --own_count_;
    ready.push_back(std::move(match));
  }
  // Erasing only when half is closed keeps a long queue linear.
  const auto open = static_cast<std::ptrdiff_t>(queue.end - queue.begin);
  if (2 * open <= std::ssize(queue.matches)) {
    queue.matches.erase(queue.matches.begin(), queue.matches.end() - open);
  }
}

void Ledger::check_absences(Match& match) const {
  const Signature& signature = *match.signature;
  const bool lacks_root = has_root(signature.collective) &&
                          index_of(match.absent, index_of(members_, signature.root)) >= 0;
  if (!match.refusal.empty() || (allows_absence(signature) && !lacks_root)) return;
  match.refusal = fmt::format("{} needs rank {}, which has joined", signature.label(),
                              lacks_root ? signature.root : members_[match.absent[0]]);
}

void Ledger::enter_join(int member, const Signature& signature, Operation* local,
                        std::vector<Match>& ready) {
  joined_.insert(std::lower_bound(joined_.begin(), joined_.end(), member), member);
  if (local != nullptr) own_join_ = local;
  const auto first_released = std::ssize(ready);
  cache_.for_each_queue([&](NameQueue& queue) { release(queue, ready); });
  std::sort(ready.begin() + first_released, ready.end(),
            [](const Match& a, const Match& b) { return a.number < b.number; });
  if (joined_.size() < members_.size()) return;
  joined_.clear();
  --own_count_;
  own_join_->last_joined = members_[member];
  ready.push_back({.signature = &signature, .local = std::exchange(own_join_, nullptr)});
}

std::vector<Match*> Ledger::own_matches() {
  std::vector<Match*> matches;
  if (own_count_ == 0) return matches;
  cache_.for_each_queue([&](NameQueue& queue) {
    for (std::uint64_t use = queue.begin; use < queue.end; ++use) {
      if (queue.at(use).local != nullptr) matches.push_back(&queue.at(use));
    }
  });
  std::ranges::sort(matches, {}, &Match::number);
  return matches;
}

std::vector<Operation*> Ledger::own() {
  std::vector<Operation*> operations;
  for (const Match* match : own_matches()) operations.push_back(match->local);
  if (own_join_ != nullptr) operations.push_back(own_join_);
  return operations;
}

std::vector<Operation*> Ledger::withdraw_own() {
  std::vector<Operation*> operations = own();
  for (Match* match : own_matches()) match->local = nullptr;
  own_join_ = nullptr;
  own_count_ = 0;
  return operations;
}

}  // namespace roundel
