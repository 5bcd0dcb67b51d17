#include "runtime/negotiation/controller.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"

namespace roundel {
namespace {

/// An exception aborts the job, since the other ranks would wait for this input forever.
bool is_input_ready(const Operation& operation) {
  try {
    return !operation.request.hooks.input_ready || operation.request.hooks.input_ready();
  } catch (...) {
    const Error thrown = current_error();
    // Never pass on `peer_lost`. It would end only this controller, on the assumption that the
    // other ranks see the loss too.
    fail(thrown.code() == ErrorCode::peer_lost ? ErrorCode::system : thrown.code(),
         "the input_ready hook of '{}' threw: {}", operation.request.name, thrown.what());
  }
}

}  // namespace

Controller::Controller(const Context& context, ChannelKey key)
    : context_(context),
      key_(std::move(key)),
      set_record_(context.diagnostics.add_set(key_)),
      queue_(std::chrono::microseconds(context.settings.batch_delay_us)),
      ready_table_(key_.members, index_of(key_.members, context.transport.topology().rank),
                   context.settings.cache_capacity),
      reservation_(context.gpu.launch_order(), key_) {
  strand_.emplace(run());
}

void Controller::connect() {
  rounds_ = &context_.health.rounds_of(key_);
  comm_ = std::make_unique<Communicator>(context_.transport, context_.selector, context_.settings,
                                         key_);
  exchange_ = std::make_unique<Exchange>(*comm_);
  nan_check_ = std::make_unique<NanCheck>(context_, *comm_);
  eager_path_ = std::make_unique<EagerPath>(context_, *comm_, *exchange_, *nan_check_);
  executor_ = std::make_unique<Executor>(context_, *comm_, *nan_check_, reservation_);
}

Task<> Controller::run() {
  connect();
  while (!is_closed_) {
    is_in_round_ = has_round_arrived_ = false;
    co_await until([this] { return is_in_round_ || should_start_round(); });
    on_fast_path_ = nullptr;
    if (!is_in_round_) {
      begin_round(announcing_.size() == 1 ? eager_path_->pack(*announcing_[0]) : nullptr);
    }
    context_.diagnostics.note_announced(*set_record_, announcing_);
    co_await exchange_->complete();
    has_round_arrived_ = true;
    const Clock::time_point arrival = Clock::now();

    const std::uint64_t first_new = ready_table_.next_number();
    ready_table_.record_round(exchange_->groups(), announcing_, ready_);
    if (context_.log.shows(LogLevel::trace)) trace_round();
    announcing_.clear();
    reservation_.note_ready(ready_, ready_table_.reservations());
    context_.diagnostics.note_matched(*set_record_, ready_, arrival, ready_table_.has_own());
    for (const auto& [name, payload] : ready_table_.take_missed_barriers()) {
      context_.frozen_plans.follow(key_, name, payload);
    }

    // Each member sent one announcement, so a match that is both new and ready is the operation
    // that all of them announced.
    const bool arrived_eagerly = exchange_->has_all_payloads() && ready_.size() == 1 &&
                                 ready_[0].number == first_new &&
                                 ready_[0].announcers == comm_->size() && ready_[0].refusal.empty();
    if (!arrived_eagerly || !eager_path_->run(ready_[0])) co_await executor_->run(ready_);
    reservation_.release();
    is_closed_ = std::any_of(ready_.begin(), ready_.end(), [](const Match& match) {
      return match.signature->control == Control::close && match.refusal.empty();
    });
    ready_.clear();
    ++*rounds_;
    if (ready_table_.has_own()) context_.diagnostics.note_awaits_peers(*set_record_, true);
  }
}

bool Controller::advance() {
  if (!strand_) return false;
  try {
    if (strand_->advance()) {
      ++moves_;
      return true;
    }
  } catch (const Error& error) {
    // A member on this host may have left only because a remote member had. Report the root cause.
    if (error.code() == ErrorCode::peer_lost) context_.health.require_members(key_, *rounds_ + 1);
    throw;
  }
  if (awaits_peers()) context_.health.require_members(key_, *rounds_ + 1);
  return false;
}

void Controller::begin_round(const EagerPayload* payload) {
  is_in_round_ = true;
  has_probe_found_round_ = false;
  announcements_.clear();
  ready_table_.announce(announcing_, announcements_);
  reservation_.note_announced(announcing_);
  if (reservation_.is_wanted() && executor_->is_gpu_warm()) reservation_.reserve(announcements_);
  exchange_->post(announcements_.view(), payload);
}

bool Controller::begin_fast_round(Operation& operation) {
  if (!eager_path_ || phase() != Phase::idle || !eager_path_->suits_fast_path(operation))
    return false;
  const EagerPayload* payload = eager_path_->pack(operation);
  if (payload == nullptr) return false;
  announcing_.push_back(&operation);
  begin_round(payload);
  on_fast_path_ = &operation;
  return true;
}

bool Controller::finish_fast_round(Operation& operation, int spins) {
  if (on_fast_path_ != &operation || !exchange_->is_unanimous_within(spins)) return false;
  const Signature* signature = ready_table_.match_unanimous();
  if (signature == nullptr) return false;
  eager_path_->write_output(operation, *signature, nullptr);
  on_fast_path_ = nullptr;
  announcing_.clear();
  is_in_round_ = false;
  ++*rounds_;
  return true;
}

void Controller::start_persistent(const std::shared_ptr<Operation>& operation) {
  if (ended_by_) throw deep_copy(*ended_by_);
  if (!executor_) reject("the process set has agreed on no persistent collective");
  executor_->on_gpu().start(operation, *set_record_);
}

bool Controller::should_start_round() {
  const bool is_due = queue_.is_due();
  const bool has_peer_posted =
      !is_due && ready_table_.has_own() && comm_->control_channel().anyone_posted();
  if (is_due || has_peer_posted) queue_.take(held_);
  if (!held_.empty()) admit_ready_inputs();
  return has_peer_posted || has_probe_found_round_ || !announcing_.empty() ||
         (is_due && ready_table_.has_own() && comm_->control_channel().anyone_posted());
}

// Only a named operation may overtake one whose input is late, since the others match by order.
void Controller::admit_ready_inputs() {
  bool is_one_late = false;
  for (Operation*& operation : held_) {
    const bool may_pass = !operation->request.name.empty() && operation->control == Control::none;
    if ((!is_one_late || may_pass) && is_input_ready(*operation)) {
      operation->was_input_ready = true;
      announcing_.push_back(std::exchange(operation, nullptr));
    } else {
      is_one_late = true;
    }
  }
  std::erase(held_, nullptr);
}

void Controller::trace_round() const {
  context_.log(LogLevel::trace, "negotiation among ranks [{}]: announced {} in {} bytes, {} ready",
               fmt::join(key_.members, ", "), announcing_.size(), announcements_.view().size(),
               ready_.size());
  for (const Match& match : ready_) {
    context_.log(LogLevel::trace, "{} is {}", match.label(),
                 match.refusal.empty() ? "ready on all ranks" : "refused");
  }
}

std::uint64_t Controller::progress() const {
  return moves_ + rounds() + context_.transport.bytes_moved(key_.tag);
}

bool Controller::is_transferring_on_gpu() const {
  return std::ranges::any_of(ready_, [](const Match& match) { return match.signature->on_gpu; });
}

Phase Controller::phase() const {
  if (has_round_arrived_) return Phase::transferring;
  if (is_in_round_) return Phase::posted;
  if (queue_.due() != SubmissionQueue::kNever || !held_.empty()) return Phase::preparing;
  return ready_table_.has_own() ? Phase::listening : Phase::idle;
}

Controller::Position Controller::position() const {
  return {rounds(), executor_ ? executor_->operations_run() : operations_run_at_end_};
}

Controller::Position Controller::leave(const Error& error) {
  // The last member to close a channel clears its shared memory, so every member must open it.
  if (strand_ && rounds_ == nullptr) connect();
  end(error);
  return position();
}

void Controller::probe() {
  if (!comm_ || is_in_round_) return;
  try {
    has_probe_found_round_ = comm_->control_channel().anyone_posted();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;  // No operation needs the peer.
  }
}

bool Controller::has_message(const std::string& name) {
  if (has_ended()) return false;
  std::vector<Operation*> unannounced = held_;
  queue_.peek(unannounced);
  const auto has_name = [&](const Operation* one) { return one->request.name == name; };
  return ready_table_.unanswered(name) > std::ranges::count_if(unannounced, has_name);
}

std::vector<Operation*> Controller::open_operations() {
  std::vector<Operation*> open;
  open.reserve(ready_.size());
  for (const Match& match : ready_) open.push_back(match.local);
  for (const auto& list : {ready_table_.own(), announcing_}) {
    open.insert(open.end(), list.begin(), list.end());
  }
  queue_.peek(open);
  std::erase(open, nullptr);
  return open;
}

void Controller::end(const Error& error) {
  queue_.close(error);
  if (!ended_by_) ended_by_ = error;
  context_.diagnostics.note_awaits_peers(*set_record_, false);
  reservation_.release();
  operations_run_at_end_ = position().operations;
  strand_.reset();
  executor_.reset();
  eager_path_.reset();
  nan_check_.reset();
  exchange_.reset();
  comm_.reset();
  on_fast_path_ = nullptr;
  is_in_round_ = false;
  std::vector<Operation*> left = ready_table_.withdraw_own();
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
