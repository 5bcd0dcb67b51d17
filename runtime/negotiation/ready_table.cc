#include "runtime/negotiation/ready_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "runtime/ops/validation.h"
#include "transports/channel.h"

namespace roundel {
namespace {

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

void ReadyTable::announce(std::span<Operation* const> operations, Writer& out) {
  cache_.sweep();
  announced_.resize(operations.size());
  bool has_joined = own_join_ != nullptr;
  for (std::size_t index = 0; const Operation* operation : operations) {
    scratch_.clear();
    Signature::encode(*operation, members_[self_], scratch_);
    const std::optional<std::uint32_t> id = cache_.find(scratch_.view());
    Own& own = announced_[index++];
    own = {id.value_or(Announcement::kSpelledOut), static_cast<std::uint64_t>(self_), nullptr};
    if (operation->control == Control::join) {
      has_joined = true;
    } else {
      own.queue = id ? &cache_.queue_of(*id) : cache_.queue_named(operation->request.name).get();
      // A member that had joined skips the uses that ran without it.
      own.use = std::max(own.queue->own_end, own.queue->begin);
      own.queue->own_end = own.use + 1;
    }
    Announcement{own.id, static_cast<std::uint32_t>(own.use), scratch_.view()}.write(out);
  }
  for (const Operation* operation : operations) {
    if (!operation->notes) continue;
    scratch_.clear();
    scratch_.put_text(operation->request.name).put_text(operation->notes->own);
    Announcement{Announcement::kNote, 0, scratch_.view()}.write(out);
  }
  if (has_joined && !operations.empty()) write_reminder(out);
}

// A count does not show whether a member that has joined is in it.
void ReadyTable::write_reminder(Writer& out) {
  scratch_.clear();
  cache_.for_each_queue([&](const std::string& name, const NameQueue& queue) {
    if (queue.own_end > queue.begin) scratch_.put_text(name).put(queue.own_end);
  });
  if (scratch_.view().empty()) return;
  Announcement{Announcement::kReminder, static_cast<std::uint32_t>(self_), scratch_.view()}.write(
      out);
}

void ReadyTable::enter(std::span<const Statement> statements, std::span<Operation*> local,
                       std::vector<Match>& ready) {
  const std::size_t joined_before = joined_.size();
  std::size_t settled = 0;
  for (const Statement& statement : statements) {
    std::string_view rest = statement.announcements;
    if (&statement == statements.data() && statement.members == std::ssize(members_)) {
      settled = settle_start(rest, local, ready);
    }
    while (!rest.empty()) enter_one(Announcement::take(rest), statement);
  }
  for (std::size_t index = settled; index < local.size(); ++index) {
    attach(announced_[index], std::exchange(local[index], nullptr));
  }
  if (joined_.size() > joined_before) {
    cache_.for_each_queue(
        [&](const std::string&, NameQueue& queue) { touched_.push_back(&queue); });
  }
  for (NameQueue* queue : touched_) release(*queue, ready);
  touched_.clear();
  if (ready.size() > settled && !std::ranges::is_sorted(ready, {}, &Match::number)) {
    std::ranges::sort(ready, {}, &Match::number);
  }
  if (!notes_.empty()) deliver_notes(ready);
  if (joined_.size() < members_.size()) return;
  if (own_join_ == nullptr) fail(ErrorCode::system, "a peer announced a join in this rank's name");
  joined_.clear();
  --own_count_;
  own_join_->last_joined = members_[last_joined_];
  ready.push_back({.signature = join_signature_, .local = std::exchange(own_join_, nullptr)});
}

std::size_t ReadyTable::settle_start(std::string_view& unanimous, std::span<Operation*> local,
                                     std::vector<Match>& ready) {
  const std::size_t most = std::min(local.size(), unanimous.size() / Announcement::kShort);
  std::size_t count = 0;
  for (const char* next = unanimous.data(); count < most; ++count, next += Announcement::kShort) {
    const Own& own = announced_[count];
    const Announcement::Head head{own.id, static_cast<std::uint32_t>(own.use)};
    if (std::memcmp(next, head.data(), sizeof head) != 0) break;
    const Signature* signature = settle(own);
    if (signature == nullptr) break;
    Match& match = ready.emplace_back();
    match.signature = signature;
    match.announcers = static_cast<int>(members_.size());
    match.number = next_number_++;
    match.local = std::exchange(local[count], nullptr);
  }
  unanimous.remove_prefix(count * Announcement::kShort);
  return count;
}

const Signature* ReadyTable::settle(const Own& own) {
  if (own.id == Announcement::kSpelledOut || own.queue == nullptr || !own.queue->empty()) {
    return nullptr;
  }
  own.queue->begin = ++own.queue->end;
  return &cache_.recall(own.id).signature;
}

void ReadyTable::enter_one(const Announcement& announcement, const Statement& statement) {
  const auto& [id, use, text] = announcement;
  if (id == Announcement::kReminder) return enter_reminder(statement.witness, text);
  if (id == Announcement::kNote) return enter_note(statement.witness, text);
  const auto& entry = id == Announcement::kSpelledOut ? cache_.learn(text) : cache_.recall(id);
  if (entry.signature.control == Control::join) {
    last_joined_ = statement.witness;
    join_signature_ = &entry.signature;
    joined_.insert(std::ranges::lower_bound(joined_, last_joined_), last_joined_);
    return;
  }
  NameQueue& queue = *entry.queue;
  const std::uint64_t full_use = queue.begin + static_cast<std::uint32_t>(use - queue.begin);
  if (full_use > queue.end) {
    fail(ErrorCode::system, "a peer announced {} out of turn", entry.signature.label());
  }
  if (full_use == queue.end) {
    queue.matches.push_back({.signature = &entry.signature,
                             .first_member = statement.witness,
                             .number = next_number_++});
    ++queue.end;
  }
  Match& match = queue.at(full_use);
  match.announcers += statement.members;
  if (match.signature != &entry.signature) compare(match, statement.witness, entry.signature);
  if (match.announcers + joined_.size() >= members_.size()) touched_.push_back(&queue);
}

void ReadyTable::enter_reminder(int member, std::string_view reminder) {
  for (Reader reader(reminder); !reader.done();) {
    NameQueue& queue = *cache_.queue_named(std::string(reader.get_text()));
    queue.ends_of_joined[member] = reader.get<std::uint64_t>();
  }
}

void ReadyTable::enter_note(int member, std::string_view note) {
  Reader reader(note);
  std::vector<Notes::Note>& list = notes_[std::string(reader.get_text())];
  list.push_back({members_[member], std::string(reader.get_text())});
}

// A name is in flight only once on each member, so all its notes are for the same match.
void ReadyTable::deliver_notes(std::span<const Match> ready) {
  for (const Match& match : ready) {
    if (match.signature->collective != Collective::barrier) continue;
    auto found = notes_.extract(match.signature->name);
    if (found.empty() || match.local == nullptr || !match.local->notes) continue;
    Notes& notes = *match.local->notes;
    notes.all = std::move(found.mapped());
    std::ranges::sort(notes.all, {}, &Notes::Note::rank);
    for (const int member : match.absent) notes.joined_ranks.push_back(members_[member]);
  }
}

void ReadyTable::attach(const Own& own, Operation* operation) {
  ++own_count_;
  (own.queue != nullptr ? own.queue->at(own.use).local : own_join_) = operation;
}

void ReadyTable::compare(Match& match, int member, const Signature& signature) const {
  match.same_layout = false;
  if (!match.refusal.empty()) return;
  match.refusal =
      find_disagreement(*match.signature, members_[match.first_member], signature, members_[member])
          .value_or("");
}

void ReadyTable::release(NameQueue& queue, std::vector<Match>& ready) {
  for (; !queue.empty(); ++queue.begin) {
    Match& match = queue.at(queue.begin);
    match.absent.clear();
    for (const int member : joined_) {
      if (!queue.is_oldest_announced_by(member)) match.absent.push_back(member);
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

void ReadyTable::check_absences(Match& match) const {
  const Signature& signature = *match.signature;
  const bool lacks_root = has_root(signature.collective) &&
                          index_of(match.absent, index_of(members_, signature.root)) >= 0;
  if (!match.refusal.empty() || (allows_absence(signature) && !lacks_root)) return;
  match.refusal = fmt::format("{} needs rank {}, which has joined", signature.label(),
                              lacks_root ? signature.root : members_[match.absent[0]]);
}

std::vector<Match*> ReadyTable::own_matches() {
  std::vector<Match*> matches;
  if (own_count_ == 0) return matches;
  cache_.for_each_queue([&](const std::string&, NameQueue& queue) {
    for (std::uint64_t use = queue.begin; use < queue.end; ++use) {
      if (queue.at(use).local != nullptr) matches.push_back(&queue.at(use));
    }
  });
  std::ranges::sort(matches, {}, &Match::number);
  return matches;
}

std::vector<Operation*> ReadyTable::own() {
  std::vector<Operation*> operations;
  for (const Match* match : own_matches()) operations.push_back(match->local);
  if (own_join_ != nullptr) operations.push_back(own_join_);
  return operations;
}

std::vector<Operation*> ReadyTable::withdraw_own() {
  std::vector<Operation*> operations = own();
  for (Match* match : own_matches()) match->local = nullptr;
  own_join_ = nullptr;
  own_count_ = 0;
  return operations;
}

}  // namespace roundel
