// A small model with fixed gradient buffers, which the reducer's tests train.
#pragma once

#include <fmt/core.h>

#include "support/arrays.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace roundel::test {

using Floats = std::vector<float>;
using Indices = std::vector<int>;

/// With this, the first, the second and the remaining gradients of a `Replica` form three buckets.
inline const SettingValues kSmallBuckets{{"ROUNDEL_FUSION_BYTES", "256"},
                                         {"ROUNDEL_LOG_LEVEL", "error"}};
/// In the order of a backward pass.
inline const Indices kEveryParameter{4, 3, 2, 1, 0};

/// A rank's model and optimizer. Its gradients are multiples of 60, so every average is exact.
class Replica {
 public:
  Replica(Runtime& runtime, Reducer& shared, ReducerOptions options = {},
          const Indices& sizes = {7, 1, 0, 2000, 70})
      : reducer(shared), rank_(runtime.rank()), size_(runtime.size()) {
    std::vector<Parameter> parameters;
    for (const int size : sizes) {
      parameters.push_back({fmt::format("p{}", parameters.size()),
                            {weights.emplace_back(size, 1.0F).data(), DType::float32, {size}},
                            {gradients.emplace_back(size, -1.0F).data(), DType::float32, {size}}});
    }
    optimizer = reducer.add_optimizer(std::move(parameters), std::move(options));
  }

  static float gradient_of(int rank, int salt, int index, std::size_t element) {
    return static_cast<float>(60 * (1 + (((rank + 1) * (element + 1) + salt + index) % 13)));
  }

  /// Computes gradients, and leaves the pass open.
  void compute(int salt, const Indices& used = kEveryParameter, bool accumulates = false) {
    for (const int index : used) {
      Floats& gradient = gradients[index];
      for (std::size_t i = 0; i < gradient.size(); ++i) {
        gradient[i] = (accumulates ? gradient[i] : 0) + gradient_of(rank_, salt, index, i);
      }
      reducer.mark_ready(optimizer, index);
    }
  }

  void backward(int salt, const Indices& used = kEveryParameter, bool accumulates = false) {
    compute(salt, used, accumulates);
    reducer.finish();
  }

  void update() {
    for (const int index : kEveryParameter) {
      if (!reducer.has_gradient(optimizer, index)) continue;
      for (std::size_t i = 0; i < weights[index].size(); ++i) {
        weights[index][i] -= gradients[index][i];
      }
    }
    reducer.end_step(optimizer);
  }

  /// Plain steps on all ranks, each with its result checked.
  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      backward(step);
      EXPECT(!reducer.begin_step(optimizer));
      expect_average(passes_of_all(step));
      update();
    }
  }

  /// The rank and salt of each pass that has contributed.
  using Passes = std::vector<std::pair<int, int>>;

  Passes passes_of_all(int salt) const {
    Passes passes;
    for (int rank = 0; rank < size_; ++rank) passes.emplace_back(rank, salt);
    return passes;
  }

  Floats average(const Passes& passes, int index, float factor = 1) const {
    Floats total(gradients[index].size());
    for (std::size_t i = 0; i < total.size(); ++i) {
      for (const auto& [rank, salt] : passes) total[i] += gradient_of(rank, salt, index, i);
      total[i] = total[i] * factor / static_cast<float>(size_);
    }
    return total;
  }

  void expect_average(const Passes& passes, const Indices& indices = kEveryParameter,
                      float factor = 1) {
    for (const int index : indices) {
      EXPECT(reducer.has_gradient(optimizer, index));
      EXPECT(gradients[index] == average(passes, index, factor));
    }
  }

  Reducer& reducer;
  int optimizer = 0;
  std::vector<Floats> weights;
  std::vector<Floats> gradients;

 private:
  int rank_;
  int size_;
};

using ReplicaBody = std::function<void(Runtime&, Reducer&, Replica&)>;

inline RankBody with_replica(const ReducerOptions& options, const ReplicaBody& body) {
  return [=](Runtime& runtime) {
    Reducer reducer(runtime);
    Replica replica(runtime, reducer, options);
    body(runtime, reducer, replica);
  };
}

/// Runs `body` on three ranks: once from the first step, and once after the loop has become steady.
inline void early_and_late(const ReducerOptions& options, const ReplicaBody& body) {
  for (const int steps : {0, 4}) {
    CAPTURE(steps);
    const RankBody rank = with_replica({}, [&](Runtime& runtime, Reducer& reducer, Replica& own) {
      own.train(steps);
      reducer.set_options(own.optimizer, options);
      body(runtime, reducer, own);
    });
    run_job({.ranks = 3, .settings = kSmallBuckets}, rank);
    on_hosts("aab", rank, kSmallBuckets);
  }
}

}  // namespace roundel::test
