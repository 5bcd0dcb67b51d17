// A network with one hidden layer that learns a curve. It does not depend on Roundel.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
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
  std::vector<float> gradient = std::vector<float>(values.size());
};

class Model {
 public:
  /// Called with the index of each parameter as soon as its gradient is complete.
  using OnGradient = std::function<void(int index)>;

  explicit Model(unsigned seed) {
    std::mt19937 random(seed);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (Parameter* parameter : parameters()) {
      for (float& value : parameter->values) value = uniform(random);
    }
  }

  std::vector<Parameter*> parameters() { return {&output_, &slopes_, &biases_}; }

  /// Returns the squared error summed over the batch, and leaves its gradient in each parameter.
  float forward_and_backward(std::span<const Sample> batch, const OnGradient& on_gradient) {
    float loss = 0;
    std::vector<float> errors;
    for (const auto [x, y] : batch) {
      float error = -y;
      for (int unit = 0; unit < kUnits; ++unit) error += output_.values[unit] * hidden(unit, x);
      loss += error * error;
      errors.push_back(2 * error);
    }

    for (Parameter* parameter : parameters()) std::ranges::fill(parameter->gradient, 0.0F);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      for (int unit = 0; unit < kUnits; ++unit) {
        output_.gradient[unit] += errors[i] * hidden(unit, batch[i].x);
      }
    }
    on_gradient(0);

    for (std::size_t i = 0; i < batch.size(); ++i) {
      for (int unit = 0; unit < kUnits; ++unit) {
        const float activation = hidden(unit, batch[i].x);
        const float error = errors[i] * output_.values[unit] * (1 - activation * activation);
        slopes_.gradient[unit] += error * batch[i].x;
        biases_.gradient[unit] += error;
      }
    }
    on_gradient(1);
    on_gradient(2);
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
