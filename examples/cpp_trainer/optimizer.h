// SGD with momentum. Roundel's reducer averages the gradient over all ranks' samples.
#pragma once

#include <roundel/roundel.h>

#include <span>
#include <utility>
#include <vector>

#include "model.h"

inline roundel::Tensor view_of(std::vector<float>& values) {
  return {.data = values.data(), .dtype = roundel::DType::float32, .shape = {std::ssize(values)}};
}

class DistributedSgd {
 public:
  /// Broadcasts rank 0's weights to all ranks.
  DistributedSgd(roundel::Runtime& runtime, Model& model) : model_(model), reducer_(runtime) {
    roundel::Request broadcast{.collective = roundel::Collective::broadcast, .root = 0};
    std::vector<roundel::Parameter> views;
    for (Parameter* parameter : model.parameters()) {
      broadcast.operands.push_back(roundel::in_place(view_of(parameter->values)));
      views.push_back({parameter->name, view_of(parameter->values), view_of(parameter->gradient)});
      velocities_.emplace_back(parameter->values.size());
    }
    runtime.run(std::move(broadcast));
    id_ = reducer_.add_optimizer(std::move(views), {.name = "sgd"});
  }

  /// Returns this rank's loss. Full buckets are reduced while the model computes the rest.
  float backward(std::span<const Sample> batch) {
    reducer_.set_batch_weight(id_, static_cast<double>(batch.size()));
    const float loss =
        model_.forward_and_backward(batch, [this](int index) { reducer_.mark_ready(id_, index); });
    reducer_.finish();
    return loss;
  }

  void step() {
    reducer_.begin_step(id_);
    // Dividing by this gives each sample the same weight, even if the ranks' batch sizes differ.
    const auto samples = static_cast<float>(reducer_.batch_weight(id_));
    for (std::size_t index = 0; Parameter* parameter : model_.parameters()) {
      std::vector<float>& velocity = velocities_[index++];
      for (std::size_t i = 0; i < velocity.size(); ++i) {
        velocity[i] = kMomentum * velocity[i] + parameter->gradient[i] / samples;
        parameter->values[i] -= kLearningRate * velocity[i];
      }
    }
    reducer_.end_step(id_);
  }

 private:
  static constexpr float kLearningRate = 0.02F;
  static constexpr float kMomentum = 0.9F;

  Model& model_;
  roundel::Reducer reducer_;
  int id_ = 0;
  std::vector<std::vector<float>> velocities_;
};
