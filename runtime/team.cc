#include "runtime/team.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/spin.h"
#include "collectives/messages.h"

namespace roundel {
namespace {

/// Opens a member's message in a round. Its announcements follow, and the input of a small
/// allreduce may end the message.
struct RoundHeader {
  std::uint32_t announcement_bytes : 30;
  std::uint32_t has_payload : 1;
  /// The announcements do not fit, and follow in further steps.
  std::uint32_t is_oversized : 1;
};

RoundHeader header_of(const Forum& forum, int member) {
  RoundHeader header{};
  std::memcpy(&header, forum.message(member).data(), sizeof header);
  return header;
}

/// An exception ends the job, since the other ranks would wait for this input for ever.
bool is_input_ready(const Operation& operation) {
  try {
    return !operation.request.hooks.input_ready || operation.request.hooks.input_ready();
  } catch (...) {
    const Error thrown = current_error();
    // A lost peer would end only this team, on the assumption that the others see the loss too.
    fail(thrown.code() == ErrorCode::peer_lost ? ErrorCode::system : thrown.code(),
         "the input_ready hook of '{}' threw: {}", operation.request.name, thrown.what());
  }
}

}  // namespace

Team::Team(const Context& context, ChannelKey key)
    : context_(context),
      key_(std::move(key)),
      log_(context.journal.add_set(key_)),
      queue_(std::chrono::microseconds(context.settings.batch_delay_us)),
      ledger_(key_.members, index_of(key_.members, context.transport.topology().rank),
              context.settings.cache_capacity) {
  strand_.emplace(run());
}

Task<> Team::run() {
  rounds_ = &context_.transport.rounds_of(key_);
  group_ = std::make_unique<Group>(context_.transport, context_.selector, context_.settings, key_);
  forum_ = &group_->forum();
  executor_ = std::make_unique<Executor>(context_, *group_);
  while (!is_closed_) {
    is_in_round_ = has_round_arrived_ = false;
    co_await until([this] { return is_in_round_ || should_start_round(); });
    if (!is_in_round_) begin_round();
    context_.journal.note_announced(*log_, announcing_);
    co_await until([this] { return forum_->arrived(); });
    has_round_arrived_ = true;
    const Clock::time_point arrival = Clock::now();

    bool all_have_payloads = true;
    bool any_is_oversized = false;
    for (int member = 0; member < forum_->size(); ++member) {
      const RoundHeader header = header_of(*forum_, member);
      all_have_payloads &= header.has_payload != 0;
      any_is_oversized |= header.is_oversized != 0;
    }
    std::vector<std::string> oversized;
    if (any_is_oversized) oversized = co_await allgather_messages(*forum_, announcements_.bytes());
    const std::uint64_t first_new = ledger_.next_number();
    enter_announcements(oversized);
    context_.journal.note_matched(*log_, ready_, arrival, ledger_.has_own());

    // With one announcement each, a match that is both new and ready is the one that all announced.
    if (all_have_payloads && ready_.size() == 1 && ready_[0].number == first_new &&
        ready_[0].announcers == forum_->size() && ready_[0].refusal.empty()) {
      executor_->run_piggybacked(ready_[0]);
    } else {
      co_await executor_->run(ready_);
    }
    is_closed_ = std::any_of(ready_.begin(), ready_.end(), [](const Match& match) {
      return match.signature->control == Control::close && match.refusal.empty();
    });
    ready_.clear();
    ++*rounds_;
  }
}

bool Team::advance() {
  if (!strand_) return false;
  try {
    if (strand_->advance()) {
      ++moves_;
      return true;
    }
  } catch (const Error& error) {
    // A member of this host may have left only because one elsewhere had.
    if (error.code() == ErrorCode::peer_lost)
      context_.transport.require_members(key_, *rounds_ + 1);
    throw;
  }
  if (awaits_peers()) context_.transport.require_members(key_, *rounds_ + 1);
  return false;
}

void Team::begin_round() {
  is_in_round_ = true;
  forum_->publish(write_announcements());
}

Team::Shortcut Team::try_shortcut(Operation& operation, int spins) {
  if (!executor_ || is_in_round_ || !executor_->can_take_shortcut(operation))
    return Shortcut::declined;
  announcing_.push_back(&operation);
  begin_round();
  if (!arrives_within(spins) || !is_unanimous() ||
      !ledger_.settle_unanimous(announcements_.view())) {
    return Shortcut::begun;
  }
  executor_->finish_shortcut(operation);
  context_.journal.note_shortcut(operation, *log_);
  announcing_.clear();
  is_in_round_ = false;
  ++*rounds_;
  return Shortcut::finished;
}

bool Team::arrives_within(int spins) {
  try {
    for (; !forum_->arrived(); relax_cpu()) {
      if (spins-- == 0) return false;
    }
    return true;
  } catch (const Error&) {
    return false;  // The engine will meet it again, and knows what to do.
  }
}

bool Team::is_unanimous() const {
  const std::span<const std::byte> own = forum_->message(forum_->rank());
  const std::size_t length = sizeof(RoundHeader) + announcements_.view().size();
  for (int member = 0; member < forum_->size(); ++member) {
    if (member == forum_->rank()) continue;
    const std::span<const std::byte> other = forum_->message(member);
    if (other.size() != own.size() || std::memcmp(other.data(), own.data(), length) != 0)
      return false;
  }
  return true;
}

bool Team::should_start_round() {
  const bool is_due = queue_.is_due();
  const bool is_called = !is_due && ledger_.has_own() && forum_->anyone_posted();
  if (is_due || is_called) queue_.take(held_);
  if (!held_.empty()) admit_ready_inputs();
  return is_called || !announcing_.empty() ||
         (is_due && ledger_.has_own() && forum_->anyone_posted());
}

// Only a named operation may pass one whose input is late: the others match by their order.
void Team::admit_ready_inputs() {
  bool is_one_late = false;
  for (Operation*& operation : held_) {
    const bool may_pass = !operation->request.name.empty() && operation->control == Control::none;
    if ((!is_one_late || may_pass) && is_input_ready(*operation)) {
      announcing_.push_back(std::exchange(operation, nullptr));
    } else {
      is_one_late = true;
    }
  }
  std::erase(held_, nullptr);
}

std::int64_t Team::write_announcements() {
  announcements_.clear();
  ledger_.announce(announcing_, announcements_);
  const std::string_view bytes = announcements_.view();
  std::byte* outbox = forum_->outbox();
  RoundHeader header{};
  std::int64_t size = sizeof header;
  header.is_oversized = size + std::ssize(bytes) > forum_->capacity() / 4 ? 1 : 0;
  if (header.is_oversized == 0) {
    header.announcement_bytes = bytes.copy(reinterpret_cast<char*>(outbox + size), bytes.size());
    size += std::ssize(bytes);
    if (announcing_.size() == 1 && executor_->can_piggyback(*announcing_[0])) {
      const Operation& operation = *announcing_[0];
      header.has_payload = 1;
      size = round_up(size, operation.bytes < 64 ? 8 : 64);
      const auto* input = static_cast<const std::byte*>(operation.request.operands[0].input.data);
      std::copy_n(input, operation.bytes, outbox + size);
      size += operation.bytes;
    }
  }
  std::memcpy(outbox, &header, sizeof header);
  return size;
}

void Team::enter_announcements(std::span<const std::string> oversized) {
  for (int member = 0; member < forum_->size(); ++member) {
    if (!oversized.empty()) {
      ledger_.enter(member, oversized[member], announcing_, ready_);
      continue;
    }
    const auto* text = reinterpret_cast<const char*>(forum_->message(member).data());
    ledger_.enter(member,
                  {text + sizeof(RoundHeader), header_of(*forum_, member).announcement_bytes},
                  announcing_, ready_);
  }
  if (context_.log.shows(LogLevel::trace)) trace_round();
  announcing_.clear();
}

void Team::trace_round() const {
  context_.log(LogLevel::trace, "negotiation among ranks [{}]: announced {} in {} bytes, {} ready",
               fmt::join(key_.members, ", "), announcing_.size(), announcements_.view().size(),
               ready_.size());
  for (const Match& match : ready_) {
    context_.log(LogLevel::trace, "{} is {}", match.signature->label(),
                 match.refusal.empty() ? "ready on all ranks" : "refused");
  }
}

Phase Team::phase() const {
  if (has_round_arrived_) return Phase::transferring;
  if (is_in_round_) return Phase::posted;
  if (queue_.due() != SubmissionQueue::kNever || !held_.empty()) return Phase::preparing;
  return ledger_.has_own() ? Phase::listening : Phase::absent;
}

std::vector<Operation*> Team::open_operations() {
  std::vector<Operation*> open;
  open.reserve(ready_.size());
  for (const Match& match : ready_) open.push_back(match.local);
  for (const auto& list : {ledger_.own(), announcing_}) {
    open.insert(open.end(), list.begin(), list.end());
  }
  queue_.peek(open);
  std::erase(open, nullptr);
  return open;
}

void Team::end(const Error& error) {
  queue_.close(error);
  strand_.reset();
  executor_.reset();
  group_.reset();
  is_in_round_ = false;
  std::vector<Operation*> left = ledger_.withdraw_own();
  for (const Match& match : std::exchange(ready_, {})) left.push_back(match.local);
  for (auto* list : {&announcing_, &held_}) {
    left.insert(left.end(), list->begin(), list->end());
    list->clear();
  }
  queue_.take(left);
  std::erase(left, nullptr);
  context_.registry.finish(left, &error);
}

}  // namespace roundel
