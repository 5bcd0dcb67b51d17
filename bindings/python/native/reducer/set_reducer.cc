#include "reducer/set_reducer.h"

#include <algorithm>

#include "operations.h"
#include "tensors/torch_profiler.h"
#include "waiting.h"

namespace roundel::python {

void SetReducer::connect(int process_set) {
  const auto without_gil = [](const std::function<void()>& wait) {
    const ProfilerEvent event;
    const Waiting waiting;
    wait();
  };
  core_ = std::make_shared<Reducer>(*session()->runtime(), process_set, without_gil);
  for (int number = 0; number < std::ssize(optimizers_); ++number) register_with_core(number);
}

void SetReducer::register_with_core(int number) {
  // A removed optimizer still takes its number, since another rank may not have removed it yet.
  const std::shared_ptr<Gradients> own =
      optimizers_[number] ? optimizers_[number] : std::make_shared<Gradients>(nb::none());
  core_->add_optimizer(own, own->options());
  for (const Gradient& gradient : own->all()) {
    const int index = core_->add_parameter(number, gradient.name, gradient.group);
    if (own->is_removed(index)) core_->remove_parameter(number, index);
  }
  if (!optimizers_[number]) core_->remove_optimizer(number);
}

void SetReducer::disconnect() {
  core_ = nullptr;
  is_in_pass_ = is_accumulating_ = false;
  for (const int number : live_) {
    optimizers_[number]->disconnect();
    optimizers_[number]->install_pre_hooks();
  }
}

int SetReducer::add_optimizer(nb::object client) {
  const int number = static_cast<int>(optimizers_.size());
  optimizers_.emplace_back(std::make_shared<Gradients>(std::move(client)))->configure();
  live_.push_back(number);
  if (core_) register_with_core(number);
  return number;
}

void SetReducer::configure(int number) {
  gradients(number).configure();
  if (Reducer* core = core_with(number)) core->options(number) = gradients(number).options();
}

int SetReducer::add_parameter(int number, nb::object parameter, const std::string& name,
                              int group) {
  if (Reducer* core = core_with(number)) core->add_parameter(number, name, group);
  return gradients(number).add(std::move(parameter), name, group);
}

const std::shared_ptr<Gradients>& SetReducer::shared_gradients(int number) const {
  if (!optimizers_.at(number)) throw nb::value_error("the optimizer has been discarded");
  return optimizers_[number];
}

// The garbage collector may remove a parameter at any time, even during a call to the core. So the
// core is told only here.
void SetReducer::forward_removals() {
  std::erase_if(live_, [this](int number) {
    Reducer* const core = core_with(number);
    for (const int index : optimizers_[number]->take_removed()) {
      if (core != nullptr) core->remove_parameter(number, index);
    }
    if (!optimizers_[number]->is_closed()) return false;
    if (core != nullptr) core->remove_optimizer(number);
    optimizers_[number] = nullptr;
    return true;
  });
}

void SetReducer::check_idle() const {
  if (is_busy_) {
    throw std::runtime_error(
        "another thread is reducing these gradients; only one at a time may call backward() or "
        "step() on the optimizers of a process set");
  }
  if (is_in_pass_) {
    throw std::runtime_error(
        "a distributed optimizer cannot step or clear its gradients during backward(), as in a "
        "hook or on another thread, because they are reduced only when it returns");
  }
}

void SetReducer::publish_all(bool keeps_placeholders) {
  is_busy_ = false;
  for (const int number : live_) optimizers_[number]->publish(keeps_placeholders);
}

void SetReducer::begin_pass(nb::handle first) {
  if (is_in_pass_) return;
  check_idle();
  forward_removals();
  const auto is_weighted = [this](int number) { return optimizers_[number]->has_next_weight(); };
  if (!core_ && std::ranges::none_of(live_, is_weighted)) return;
  is_in_pass_ = true;
  for (const int number : live_) optimizers_[number]->begin_pass(first);
}

void SetReducer::install_pre_hooks() {
  for (const int number : live_) optimizers_[number]->install_pre_hooks();
}

void SetReducer::before_accumulation(int number, int index) {
  if (is_in_pass_) optimizers_[number]->note_before_accumulation(index);
}

void SetReducer::after_accumulation(int number, int index) {
  if (!is_in_pass_) return;
  optimizers_[number]->find_after_accumulation(
      index, std::bind_front(&SetReducer::accumulate, this, number));
}

void SetReducer::accumulate(int number, int index, nb::object gradient) {
  if (!std::exchange(is_accumulating_, true)) {
    for (const int each : live_) {
      Reducer* const core = core_with(each);
      if (optimizers_[each]->begin_accumulating() && core != nullptr)
        core->mark_ready(each, kBatchWeight);
    }
  }
  optimizers_[number]->accumulate(index, std::move(gradient));
  if (Reducer* core = core_with(number)) core->mark_ready(number, index);
}

void SetReducer::end_pass(bool is_complete) {
  if (!std::exchange(is_in_pass_, false)) return;
  is_busy_ = true;
  std::exception_ptr error;
  try {
    install_pre_hooks();
    for (const int number : live_) {
      optimizers_[number]->find_remaining(std::bind_front(&SetReducer::accumulate, this, number));
    }
  } catch (...) {
    if (std::exchange(is_complete, false)) error = std::current_exception();
  }
  try {
    if (std::exchange(is_accumulating_, false)) is_complete ? finish() : abandon();
  } catch (...) {
    error = std::current_exception();
  }
  publish_all(false);
  if (error) std::rethrow_exception(error);
}

void SetReducer::finish() {
  // Hold a reference, since another thread may shut down during the wait.
  if (const std::shared_ptr<Reducer> core = core_) return core->finish();
  for (const int number : live_) {
    optimizers_[number]->end_pass();
    optimizers_[number]->reduce_alone();
  }
}

void SetReducer::abandon() {
  if (core_) return core_->abandon();
  for (const int number : live_) {
    optimizers_[number]->end_pass();
    optimizers_[number]->clear(false);
  }
}

template <class Work>
void SetReducer::with_gradients(bool keeps_placeholders, Work work) {
  check_idle();
  forward_removals();
  const std::shared_ptr<Reducer> core = core_;
  if (!core) return;
  is_busy_ = true;
  try {
    for (const int number : live_) optimizers_[number]->take_back(false);
    work(*core);
  } catch (...) {
    publish_all(false);
    throw;
  }
  publish_all(keeps_placeholders);
}

void SetReducer::reduce(const std::vector<int>& numbers) {
  with_gradients(true, [&](Reducer& core) { core.reduce(numbers); });
}

std::optional<int> SetReducer::synchronize(const std::vector<int>& numbers, bool is_step) {
  std::optional<int> source;
  with_gradients(false, [&](Reducer& core) {
    source = is_step ? core.begin_step(numbers) : core.synchronize(numbers);
  });
  return source;
}

void SetReducer::copy_gradients(int number, int source) {
  with_gradients(false, [&](Reducer& core) { core.copy_gradients(number, source); });
}

void SetReducer::leave_local(const std::vector<int>& numbers) {
  with_gradients(false, [&](Reducer& /*core*/) {
    for (const int number : numbers) gradients(number).make_plain();
  });
}

void SetReducer::end_step(int number, bool is_taken) {
  const std::shared_ptr<Reducer> core = core_;
  core_with(number) != nullptr ? core->end_step(number, is_taken) : gradients(number).end_step();
}

void SetReducer::discard(int number) {
  check_idle();
  gradients(number).discard();
  if (Reducer* core = core_with(number)) core->restart(number);
}

}  // namespace roundel::python
