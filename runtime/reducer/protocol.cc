#include "runtime/reducer/protocol.h"

#include <algorithm>

#include "base/errors.h"
#include "transports/channel.h"

namespace roundel {

int Reducer::Protocol::add(std::shared_ptr<GradientStore>&& store, ReducerOptions&& options) {
  reset_after_join();
  frozen_.thaw();  // The next pass may reach none of the plan's optimizers.
  optimizers_.try_emplace(optimizer_count_, submitter_, std::move(store), std::move(options));
  return optimizer_count_++;
}

ReducedOptimizer& Reducer::Protocol::at(int number) {
  reset_after_join();
  const auto found = optimizers_.find(number);
  if (found != optimizers_.end()) return found->second;
  if (number < 0 || number >= optimizer_count_) reject("there is no optimizer {}", number);
  reject("this optimizer has been discarded, here or on another rank");
}

std::set<std::string> Reducer::Protocol::parameter_names() const {
  std::set<std::string> names;
  for (const auto& [number, optimizer] : optimizers_) {
    for (std::size_t slot = 1; slot < optimizer.buckets.slot_count(); ++slot) {
      names.insert(optimizer.buckets.name_of_slot(slot));
    }
  }
  return names;
}

void Reducer::Protocol::reset_after_join() {
  const int joins = submitter_.coordinator().joins();
  if (std::exchange(joins_, joins) == joins) return;
  for (auto& [number, optimizer] : optimizers_) {
    optimizer.buckets.reset();
    optimizer.history = {};
    optimizer.steps = optimizer.updates = 0;
    optimizer.source.reset();
  }
  synchronizations_ = passes_ = 0;
  are_ranks_in_step_ = true;
  joined_ranks_.clear();
  checksums_.clear();
  frozen_.reset();
  deferral_.reset();
}

void Reducer::Protocol::mark_ready(int number, int index) {
  if (at(number).buckets.begins_communicating_pass()) {
    read_deferred_statuses();
    if (!contains(number)) return;
    frozen_.check_capture(number);
  }
  at(number).buckets.mark_ready(index, !frozen_.is_round_frozen());
  if (frozen_.is_round_frozen() && index != kBatchWeight) frozen_.start_full_buckets();
}

void Reducer::Protocol::finish() {
  reset_after_join();
  bool waits = false;
  for (auto& [number, optimizer] : optimizers_) {
    waits |= optimizer.buckets.end_pass() && optimizer.buckets.options().waits_in_finish;
  }
  if (!waits) return;
  ++passes_;
  run_rounds(LoopPhase::backward);
}

// The other ranks learn of it in this rank's next round, so abandoning a pass never blocks.
void Reducer::Protocol::abandon() {
  for (auto& [number, optimizer] : optimizers_) optimizer.buckets.abandon_pass();
}

void Reducer::Protocol::reduce(std::span<const int> numbers) {
  for (const int number : numbers) at(number).buckets.make_due();
  ++passes_;
  run_rounds(LoopPhase::use);
}

std::optional<int> Reducer::Protocol::synchronize(std::span<const int> numbers, bool is_step) {
  if (numbers.empty()) reject("a step needs an optimizer");
  const int stepping = numbers[0];
  for (const int number : numbers) at(number);
  deferral_.begin_step(numbers);
  const bool is_expected = is_step && is_step_as_expected(numbers);
  const bool needs_wait = !is_expected || (deferral_.is_open() && !defer_step(stepping));
  std::optional<int> source;
  if (needs_wait && !wait_for_step(numbers)) {
    at(stepping).history.record(passes_, are_ranks_in_step_ && !has_reduced_);
    source = at(stepping).source;
    if (source && index_of(joined_ranks_, *source) >= 0) source.reset();
    copy_from_sources(numbers);
    if (is_step) compare_new_weights(numbers);
  }
  for (const int number : numbers) {
    at(number).buckets.restart_passes();
    at(number).is_synchronized = true;
  }
  deferral_.end_step(numbers);
  frozen_.note_step(is_step && at(stepping).history.expects(passes_), !deferral_.is_open());
  ++synchronizations_;
  passes_ = 0;
  are_ranks_in_step_ = true;
  return source;
}

bool Reducer::Protocol::is_step_as_expected(std::span<const int> numbers) {
  if (!at(numbers[0]).history.expects(passes_) || !are_ranks_in_step_ || status_) return false;
  return std::ranges::all_of(numbers, [this](int number) {
    ReducedOptimizer& optimizer = at(number);
    Buckets& buckets = optimizer.buckets;
    return !optimizer.source && buckets.has_results() && !buckets.has_started() &&
           !buckets.weight_check().has_new_parameters() && !buckets.has_local_gradients();
  });
}

bool Reducer::Protocol::defer_step(int stepping) {
  if (!deferral_.is_allowed() || frozen_.plan() == nullptr) return false;
  RankStatus own = prepare_status(LoopPhase::step, stepping);
  own.frozen.is_deferred = true;
  const std::string name = deferral_.next_status_name(status_name_);
  deferral_.defer(submitter_.allgather_payload(name, own.encode(), false), *frozen_.plan());
  deferral_.note_deferred_round({});
  return true;
}

bool Reducer::Protocol::wait_for_step(std::span<const int> numbers) {
  has_reduced_ = false;
  while (true) {
    for (const int number : numbers) at(number).buckets.make_due();
    const RoundSummary summary = run_rounds(LoopPhase::step, numbers[0]);
    if (!summary.has_passes) return summary.frozen.deferring_rank.has_value();
  }
}

// An optimizer that is not stepping now keeps its source. Its gradients may still be clipped, so
// they are copied again at its own step.
void Reducer::Protocol::copy_from_sources(std::span<const int> numbers) {
  std::vector<std::pair<int, int>> copies;
  for (auto& [number, optimizer] : optimizers_) {
    if (!optimizer.source) continue;
    const ReducerOptions& options = optimizer.buckets.options();
    if (!options.is_sharded && index_of(joined_ranks_, *optimizer.source) < 0) {
      copies.emplace_back(number, *optimizer.source);
    }
    if (index_of(numbers, number) >= 0 || !options.communicates) optimizer.source.reset();
  }
  for (const auto& [number, source] : copies) {
    if (contains(number)) copy_gradients(number, source);
  }
}

void Reducer::Protocol::copy_gradients(int number, int source) {
  at(number).buckets.begin_copy(submitter_.rank() == source);
  reduced_[number] = false;
  run_rounds(LoopPhase::step, number);
}

void Reducer::Protocol::compare_new_weights(std::span<const int> numbers) {
  bool has_new = false;
  for (const int number : numbers) {
    WeightCheck& check = at(number).buckets.weight_check();
    if (!check.has_new_parameters()) continue;
    check.hash_new_parameters();
    has_new = true;
  }
  if (has_new) run_rounds(LoopPhase::step, numbers[0]);
}

// A step on gradients that were never reduced is deliberately local, so its weights are not
// compared.
void Reducer::Protocol::end_step(int number, bool is_taken) {
  ReducedOptimizer& optimizer = at(number);
  Buckets& buckets = optimizer.buckets;
  const bool is_shared = std::exchange(optimizer.is_synchronized, false) || buckets.has_results();
  buckets.end_step(is_taken);
  submitter_.coordinator().diagnostics().count_step(&optimizer);
  if (!is_taken || !is_shared) return;
  ++optimizer.steps;
  note_update(number);
}

void Reducer::Protocol::note_update(int number) {
  ReducedOptimizer& optimizer = at(number);
  WeightCheck& check = optimizer.buckets.weight_check();
  // Weights cannot be read during a capture, and a replay runs nothing on the host.
  if (optimizer.buckets.store().is_capturing()) return;
  ++optimizer.updates;
  check.has_new_parameters() ? check.hash_new_parameters() : check.hash_window(optimizer.updates);
}

RoundSummary Reducer::Protocol::run_rounds(LoopPhase phase, int stepping) {
  read_deferred_statuses();
  deferral_.prepare_copy();
  for (auto& [number, optimizer] : optimizers_) {
    if (optimizer.buckets.is_due()) frozen_.check_capture(number);
  }
  try {
    // Another reducer's status may still be in flight, under the same name.
    if (status_name_ == kStatusName) {
      submitter_.coordinator().frozen_plans().check_unread_status(
          submitter_.key(), [this](Operation& barrier) { submitter_.wait(barrier); });
    }
    if (status_) act_on(complete_round());
    RoundSummary summary;
    do {
      begin_round(phase, stepping);
      summary = complete_round();
    } while (act_on(summary));
    // A rank counts the passes that it has skipped too, even one that ends in the error below.
    if (phase == LoopPhase::step && summary.has_passes) ++passes_;
    end_reductions(summary);
    if (auto error = std::exchange(non_finite_, std::nullopt)) throw Error(*error);
    return summary;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::non_finite) drop_gradients();
    throw;
  }
}

void Reducer::Protocol::begin_round(LoopPhase phase, int stepping) {
  frozen_.start_remaining_buckets();
  RankStatus own = prepare_status(phase, stepping);
  own.frozen = frozen_.end_launches();
  own.frozen.is_deferred = phase == LoopPhase::backward && deferral_.is_allowed() &&
                           !own.frozen.is_captured && frozen_.has_sent_everything(own);
  status_ = submitter_.allgather_payload(deferral_.next_status_name(status_name_), own.encode(),
                                         !own.frozen.is_deferred);
  if (own.frozen.is_deferred) deferral_.defer(status_, *frozen_.plan());
  for (auto& [number, optimizer] : optimizers_) optimizer.buckets.submit_prepared();
}

RankStatus Reducer::Protocol::prepare_status(LoopPhase phase, int stepping) {
  RankStatus own{phase, stepping, synchronizations_, optimizer_count_};
  for (auto& [number, optimizer] : optimizers_) {
    if (optimizer.buckets.is_removed() && !optimizer.buckets.has_started()) continue;
    OptimizerStatus& status = own.optimizers[number] = optimizer.buckets.prepare();
    status.steps = optimizer.steps;
  }
  return own;
}

std::string Reducer::Protocol::name_of_part(int number, std::optional<int> slot) {
  const auto found = optimizers_.find(number);
  if (found == optimizers_.end()) return fmt::format("optimizer {}", number);
  Buckets& buckets = found->second.buckets;
  return slot ? buckets.name_of_slot(*slot) : buckets.options().name;
}

RoundSummary Reducer::Protocol::complete_round() {
  RoundSummary summary = read_status();
  for (auto& [number, optimizer] : optimizers_) {
    const auto [all, is_unknown] = summary.optimizers.try_emplace(number);
    all->second.is_removed |= is_unknown;
    optimizer.buckets.start_missing(all->second);
  }
  for (auto& [number, optimizer] : optimizers_) {
    std::optional<Error> error = optimizer.buckets.collect(summary.optimizers[number]);
    if (!summary.problem) summary.problem = std::move(error);
  }
  status_.reset();
  std::erase_if(optimizers_,
                [&](const auto& entry) { return summary.optimizers[entry.first].is_removed; });
  return summary;
}

RoundSummary Reducer::Protocol::read_status() {
  const NameOf names = std::bind_front(&Protocol::name_of_part, this);
  if (deferral_.has_unread()) {
    // This rank has sent every gradient, so its own status says which results to use.
    std::map<int, SeenChecksums> none;
    RoundSummary own = summarize({"", {{submitter_.rank(), status_->payloads->own}}}, names, none);
    deferral_.note_deferred_round(own);
    return own;
  }
  submitter_.wait(*status_);
  RoundSummary summary = summarize(*status_->payloads, names, checksums_);
  if (summary.frozen.deferring_rank) {
    deferral_.note_deferred_round(summary);
    review(summary);
    deferral_.follow_deferring_ranks(summary);
  } else {
    review(summary);
    if (deferral_.close()) are_ranks_in_step_ = false;
  }
  return summary;
}

void Reducer::Protocol::read_deferred_statuses() {
  try {
    while (deferral_.has_unread()) {
      const RoundSummary summary =
          summarize(*deferral_.take_unread()->payloads,
                    std::bind_front(&Protocol::name_of_part, this), checksums_);
      review(summary);
      joined_ranks_ = summary.joined_ranks;
      for (const auto& [number, all] : summary.optimizers) {
        if (all.is_removed) optimizers_.erase(number);
        if (contains(number)) optimizers_.at(number).buckets.drop_removed(all);
      }
    }
  } catch (const Error&) {
    drop_gradients();
    throw;
  }
}

void Reducer::Protocol::review(const RoundSummary& summary) {
  if (summary.frozen.is_fatal) {
    submitter_.coordinator().abort(summary.problem.value());
    throw Error(summary.problem.value());
  }
  deferral_.review(summary);
  frozen_.review(summary);
}

bool Reducer::Protocol::act_on(const RoundSummary& summary) {
  synchronizations_ = summary.most_synchronizations;
  joined_ranks_ = summary.joined_ranks;
  are_ranks_in_step_ &= !summary.source;
  if (summary.problem && summary.problem->code() != ErrorCode::non_finite) {
    throw Error(*summary.problem);
  }
  bool has_leftovers = false;
  for (auto& [number, optimizer] : optimizers_) {
    const OptimizerSummary& all = summary.optimizers.at(number);
    Buckets& buckets = optimizer.buckets;
    if (all.invalidated_by) {
      submitter_.coordinator().log()(
          LogLevel::warning,
          "all ranks drop the gradients of '{}', because rank {} has cleared its own, or failed "
          "in a backward pass, after some of them were reduced",
          buckets.options().name, *all.invalidated_by);
      buckets.clear();
    }
    if (!all.is_due || all.invalidated_by) continue;
    has_reduced_ = true;
    reduced_.try_emplace(number, all.is_weighted);
    if (summary.source) optimizer.source = summary.source;
    if (all.has_leftovers()) {
      buckets.plan(all);
      buckets.make_due();
      has_leftovers = true;
    } else if (!all.sparse.empty()) {
      buckets.store().reduce_sparse(std::vector(all.sparse.begin(), all.sparse.end()));
    }
  }
  if (summary.problem && !non_finite_) non_finite_ = summary.problem;
  return has_leftovers;
}

void Reducer::Protocol::end_reductions(const RoundSummary& last) {
  for (const auto& [number, is_weighted] : std::exchange(reduced_, {})) {
    if (!contains(number)) continue;
    ReducedOptimizer& optimizer = at(number);
    optimizer.buckets.end_reduction({is_weighted, !last.joined_ranks.empty(), !optimizer.source});
  }
}

// After a mismatch or a lost rank, only some gradients are reduced, so no step may use them.
void Reducer::Protocol::drop_gradients() {
  status_.reset();
  reduced_.clear();
  non_finite_.reset();
  passes_ = 0;
  checksums_.clear();
  frozen_.thaw();
  deferral_.reset();
  for (auto& [number, optimizer] : optimizers_) {
    optimizer.buckets.submit_prepared();
    optimizer.buckets.collect({});
    optimizer.buckets.clear();
    optimizer.history = {};
    optimizer.source.reset();
  }
}

}  // namespace roundel
