// Fits sin(x) with data-parallel training on several ranks, without Python.
//
//   cmake -S . -B build -DCMAKE_PREFIX_PATH="$(roundel info --cmake-prefix)"
//   cmake --build build
//   roundel run -np 4 build/cpp_trainer    # a process per rank
//   build/cpp_trainer --threads 4          # a thread per rank
#include <roundel/roundel.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <string_view>

#include "model.h"
#include "optimizer.h"

namespace {

constexpr int kSamples = 240;
constexpr int kSteps = 500;

std::vector<Sample> shard_of(int rank, int size) {
  std::vector<Sample> shard;
  for (int i = rank; i < kSamples; i += size) {
    const float x = 6.0F * static_cast<float>(i) / kSamples - 3.0F;
    shard.push_back({x, std::sin(x)});
  }
  return shard;
}

void train(const roundel::Config& config) {
  roundel::Runtime runtime(config);
  const std::vector<Sample> shard = shard_of(runtime.rank(), runtime.size());
  Model model(runtime.rank());
  DistributedSgd optimizer(runtime, model);

  for (int step = 0; step <= kSteps; ++step) {
    float loss = optimizer.backward(shard);
    optimizer.step();
    if (step % 100 != 0) continue;
    runtime.run({.operands = {roundel::in_place({.data = &loss})},
                 .name = "loss",
                 .op = roundel::ReduceOp::sum});
    if (runtime.rank() == 0) std::printf("step %3d  loss %.6f\n", step, loss / kSamples);
  }
}

void train_on_threads(int count) {
  std::vector<std::future<void>> ranks;
  for (const roundel::Config& config : roundel::thread_configs(count)) {
    ranks.push_back(std::async(std::launch::async, train, config));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 1) {
    train({});
  } else if (argc == 3 && std::string_view(argv[1]) == "--threads") {
    train_on_threads(static_cast<int>(std::strtol(argv[2], nullptr, 10)));
  } else {
    std::fprintf(stderr, "usage: %s [--threads N]\n", argv[0]);
    return 2;
  }
} catch (const roundel::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
