// The command line of roundel-bench, whose flags follow nccl-tests.
#pragma once

#include <cstdint>
#include <string>

#include "roundel/request.h"

namespace roundel::bench {

struct Options {
  /// `send` stands for a ring in which every rank sends to the next.
  Collective collective = Collective::allreduce;
  std::int64_t smallest = 16;
  std::int64_t largest = 128 << 20;
  std::int64_t factor = 2;
  int iterations = 0;  ///< 0 chooses the number by the message size.
  int warmup = 5;
  DType dtype = DType::float32;
  ReduceOp op = ReduceOp::sum;
  int root = 0;
  bool check = true;
  bool json = false;
  std::string device = "cpu";
  std::string baseline;
};

/// Exits the process after --help, and on an invalid option.
Options parse_options(int argc, char** argv);

}  // namespace roundel::bench
