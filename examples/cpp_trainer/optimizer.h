// SGD with momentum on all ranks' mean gradient, plugged into Roundel through its three hooks.
#pragma once

#include <roundel/roundel.h>

#include <utility>
#include <vector>

#include "model.h"

inline roundel::Tensor view_of(std::vector<float>& values) {
  return {.data = values.data(), .dtype = roundel::DType::float32, .shape = {std::ssize(values)}};
}

class DistributedSgd {
 public:
  /// Gives every rank the weights of rank 0.
  DistributedSgd(roundel::Runtime& runtime, const std::vector<Parameter*>& parameters)
      : runtime_(runtime) {
    roundel::Request broadcast{.collective = roundel::Collective::broadcast, .root = 0};
    for (Parameter* parameter : parameters) {
      broadcast.operands.push_back(roundel::in_place(view_of(parameter->values)));
      parameter->gradient.resize(parameter->values.size());
      states_.push_back({parameter, {}, std::vector<float>(parameter->values.size())});
    }
    runtime_.run(std::move(broadcast));
  }

  /// After an error, requests that point into this object may still be in flight.
  ~DistributedSgd() {
    if (!handles_.empty()) runtime_.shutdown();
  }

  /// Call it before the backward pass. Each layer is then averaged and updated in the background
  /// as soon as its gradient is there.
  void begin_step() {
    for (State& state : states_) {
      state.parameter->has_gradient = false;
      handles_.push_back(runtime_.submit({.collective = roundel::Collective::allreduce,
                                          .operands = {{view_of(state.parameter->gradient)}},
                                          .name = state.parameter->name,
                                          .op = roundel::ReduceOp::average,
                                          .hooks = hooks_for(state)}));
    }
  }

  /// Returns when all weights are updated, or throws `roundel::Error`.
  void finish_step() {
    for (const roundel::Handle& handle : handles_) handle.wait();
    handles_.clear();
  }

 private:
  static constexpr float kLearningRate = 0.02F;
  static constexpr float kMomentum = 0.9F;

  struct State {
    Parameter* parameter;
    std::vector<float> mean_gradient;
    std::vector<float> velocity;
  };

  static roundel::Hooks hooks_for(State& state) {
    return {.input_ready = [&state] { return state.parameter->has_gradient.load(); },
            .allocate_output =
                [&state](std::size_t /*index*/, roundel::DType, const roundel::Dims& shape) {
                  state.mean_gradient.resize(shape[0]);
                  return state.mean_gradient.data();
                },
            .completed =
                [&state](const roundel::Error* error) {
                  if (error == nullptr) update(state);
                }};
  }

  static void update(State& state) {
    for (std::size_t i = 0; i < state.velocity.size(); ++i) {
      state.velocity[i] = kMomentum * state.velocity[i] + state.mean_gradient[i];
      state.parameter->values[i] -= kLearningRate * state.velocity[i];
    }
  }

  roundel::Runtime& runtime_;
  std::vector<State> states_;
  std::vector<roundel::Handle> handles_;
};
