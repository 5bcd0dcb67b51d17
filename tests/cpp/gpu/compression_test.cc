// Compares GPU compression with the CPU's, which the Python tests check against a reference model.
#include <cmath>
#include <random>

#include "gpu/gpu_job.h"
#include "support/arrays.h"
#include "support/catch.h"

namespace roundel::test {
namespace {

/// A tensor and its residual, on the device and in host memory.
struct MirroredTensor {
  MirroredTensor(GpuRank& self, const Values& values, int stride)
      : input(DType::float32, {std::ssize(values)}, values),
        residual(DType::bfloat16, {std::ssize(values)}),
        gpu_input(self.upload(values, DType::float32, self.rank, stride)),
        gpu_residual(self.upload(Values(values.size()), DType::bfloat16)) {}

  Array input;
  Array residual;
  Tensor gpu_input;
  Tensor gpu_residual;
};

std::vector<MirroredTensor> random_tensors(GpuRank& self, const std::vector<std::int64_t>& counts) {
  std::mt19937 random(self.rank);
  std::vector<MirroredTensor> all;
  for (const std::int64_t count : counts) {
    Values values(count);
    for (double& value : values) value = std::normal_distribution<float>()(random);
    all.emplace_back(self, values, count == 700 ? 2 : 1);
  }
  return all;
}

/// Reduces the tensors as one group on the GPU and one by one on the CPU, and compares the results.
void compare_with_cpu(GpuRank& self, const std::vector<MirroredTensor>& all, Request request,
                      Compression on_cpu) {
  const bool has_residuals = on_cpu == Compression::int8;
  Request alone = request;
  alone.compression = on_cpu;
  for (const MirroredTensor& tensor_pair : all) {
    request.operands.push_back({tensor_pair.gpu_input});
    if (has_residuals)
      request.residuals.push_back({tensor_pair.gpu_residual, tensor_pair.gpu_residual, 0.5});
  }
  const Handle handle = self.submit(request);
  handle.wait();
  for (std::size_t index = 0; const MirroredTensor& tensor_pair : all) {
    alone.operands = {{tensor_pair.input.tensor()}};
    if (has_residuals)
      alone.residuals = {{tensor_pair.residual.tensor(), tensor_pair.residual.tensor(), 0.5}};
    EXPECT(self.download(*handle.output(index++)) == result_of(self.runtime.run(alone)));
    EXPECT(self.download(tensor_pair.gpu_residual) == tensor_pair.residual.values());
  }
}

TEST_CASE("GPUs compress between hosts as CPUs do") {
  const auto [ranks, hosts] = GENERATE(table<int, int>({{3, 3}, {4, 2}}));
  run_gpu_job({.ranks = ranks, .hosts = hosts}, [](GpuRank& self) {
    const std::vector<MirroredTensor> all = random_tensors(self, {1, 0, 255, 700, 257, 3000});
    for (int step = 0; step < 2; ++step) {
      const Request sum{.op = ReduceOp::sum, .prescale = 3, .compression = Compression::int8};
      compare_with_cpu(self, all, sum, Compression::int8);
    }
    if (self.size == 3) return;  // With three hosts, the GPU adds 16-bit partials in another order.
    for (const Compression cast : {Compression::fp16, Compression::bf16}) {
      compare_with_cpu(self, all, {.op = ReduceOp::sum, .compression = cast}, cast);
    }
    compare_with_cpu(self, all, {.compression = Compression::bf16}, Compression::bf16);
  });
}

TEST_CASE("GPU compression takes several chunks, and several launches in one") {
  run_gpu_job({.ranks = 4, .hosts = 2}, [](GpuRank& self) {
    std::vector<std::int64_t> counts(coding::kMaxRuns + 1, 2);
    counts.push_back(120001);
    compare_with_cpu(self, random_tensors(self, counts),
                     {.op = ReduceOp::sum, .compression = Compression::int8}, Compression::int8);
  });
}

TEST_CASE("Through host memory and on unequal hosts, a GPU's int8 becomes bf16, with one warning") {
  const GpuJobOptions staged{.ranks = 4, .settings = {{"ROUNDEL_GPU_BACKEND", "host"}}, .hosts = 2};
  const std::string staged_log = run_gpu_job(staged, [](GpuRank& self) {
    compare_with_cpu(self, random_tensors(self, {700, 5}), {.compression = Compression::int8},
                     Compression::bf16);
  });
  CHECK(occurrences(staged_log, "without error feedback, because they go through host") == 1);
  const std::string unequal_log = run_gpu_job({.ranks = 3, .hosts = 2}, [](GpuRank& self) {
    const Tensor tensor = self.upload({1 + 0x1p-12, 0x1p-20});
    const Request sum{
        .operands = {{tensor}}, .op = ReduceOp::sum, .compression = Compression::int8};
    for (int use = 0; use < 2; ++use) EXPECT(self.run(sum) == Values{3, 0x3p-20});
  });
  CHECK(occurrences(unequal_log, "because the hosts have unequal numbers of ranks") == 1);
}

}  // namespace
}  // namespace roundel::test
