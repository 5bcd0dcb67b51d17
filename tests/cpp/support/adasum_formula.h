#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>
#include <vector>

namespace roundel::test {

/// Adasum as it is defined, with every intermediate tensor written out.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
inline std::vector<double> adasum_of(std::span<const std::vector<double>> inputs) {
  if (inputs.size() == 1) return inputs[0];
  const std::size_t half = (inputs.size() + 1) / 2;
  std::vector<double> a = adasum_of(inputs.first(half));
  const std::vector<double> b = adasum_of(inputs.subspan(half));
  const auto dot = [](const auto& x, const auto& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  const auto weight = [&](const auto& x) {
    return dot(x, x) == 0 ? 1 : 1 - (dot(a, b) / (2 * dot(x, x)));
  };
  const double of_a = weight(a);
  const double of_b = weight(b);
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = (of_a * a[i]) + (of_b * b[i]);
  return a;
}

/// An input for each rank, neither parallel nor orthogonal, and exact in every float type.
inline std::vector<std::vector<double>> adasum_inputs(int ranks, std::int64_t count) {
  std::minstd_rand random(count);
  std::vector inputs(ranks, std::vector<double>(count));
  for (auto& input : inputs) {
    for (double& value : input) value = (static_cast<double>(random() % 64) - 16) / 32;
  }
  return inputs;
}

inline bool are_within(double tolerance, const std::vector<double>& a,
                       const std::vector<double>& b) {
  return std::ranges::equal(a, b, [=](double x, double y) { return std::abs(x - y) <= tolerance; });
}

}  // namespace roundel::test
