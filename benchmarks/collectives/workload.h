// The inputs and the expected outputs of the benchmark's collectives.
#pragma once

#include <vector>

#include "library.h"

namespace roundel::bench {

/// One collective at one message size.
class Workload {
 public:
  Workload(const Options& options, std::int64_t bytes, int rank, int ranks);

  /// What nccl-tests calls size and count.
  std::int64_t bytes() const { return total_ * width_; }
  std::int64_t count() const { return part_; }
  /// What turns algorithm bandwidth into bus bandwidth.
  double bus_factor() const;
  bool has_in_place_form() const;

  Call call(std::byte* first, std::byte* second, bool in_place) const;
  std::vector<std::byte> input() const;
  std::int64_t count_wrong(const std::vector<std::byte>& output) const;

 private:
  bool gathers() const;
  bool scatters() const;
  double value(int rank, std::int64_t index) const;
  double reduced(std::int64_t index) const;
  double expected(std::int64_t index) const;

  const Options& options_;
  int rank_;
  int ranks_;
  std::int64_t width_;
  std::int64_t part_;
  std::int64_t total_;
};

}  // namespace roundel::bench
