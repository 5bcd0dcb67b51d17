// A network with one hidden layer that learns a curve. It knows nothing of Roundel.
#pragma once

#include <atomic>
#include <cmath>
#include <random>
#include <span>
#include <string>
#include <vector>

struct Sample {
  float x;
  float y;
};

struct Parameter {
  std::string name;
  std::vector<float> values;
  std::vector<float> gradient{};
  /// Set once the backward pass is done with both vectors, which other threads may then use.
  std::atomic<bool> has_gradient = false;
};

class Model {
 public:
  explicit Model(unsigned seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (Parameter* parameter : parameters()) {
      for (float& value : parameter->values) value = uniform(random);
    }
  }

  std::vector<Parameter*> parameters() { return {&output_, &slopes_, &biases_}; }

  /// Returns the mean squared error, and leaves its gradient in each parameter, last layer first.
  float forward_and_backward(std::span<const Sample> batch) {
    const auto count = static_cast<float>(batch.size());
    float loss = 0;
    std::vector<float> errors;
    for (const auto [x, y] : batch) {
      float error = -y;
      for (int unit = 0; unit < kUnits; ++unit) error += output_.values[unit] * hidden(unit, x);
      loss += error * error / count;
      errors.push_back(2 * error / count);
    }

    // The optimizer may change a layer as soon as its gradient is out, so keep what is still
    // needed.
    const std::vector<float> output = output_.values;
    for (Parameter* parameter : parameters()) parameter->gradient.assign(kUnits, 0);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      for (int unit = 0; unit < kUnits; ++unit) {
        output_.gradient[unit] += errors[i] * hidden(unit, batch[i].x);
      }
    }
    output_.has_gradient = true;

    for (std::size_t i = 0; i < batch.size(); ++i) {
      for (int unit = 0; unit < kUnits; ++unit) {
        const float activation = hidden(unit, batch[i].x);
        const float error = errors[i] * output[unit] * (1 - activation * activation);
        slopes_.gradient[unit] += error * batch[i].x;
        biases_.gradient[unit] += error;
      }
    }
    slopes_.has_gradient = true;
    biases_.has_gradient = true;
    return loss;
  }

 private:
  static constexpr int kUnits = 16;

  float hidden(int unit, float x) const {
    return std::tanh(slopes_.values[unit] * x + biases_.values[unit]);
  }

  Parameter slopes_{"hidden.slopes", std::vector<float>(kUnits)};
  Parameter biases_{"hidden.biases", std::vector<float>(kUnits)};
  Parameter output_{"output.weights", std::vector<float>(kUnits)};
};
