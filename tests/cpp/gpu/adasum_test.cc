#include "gpu/gpu_job.h"
#include "support/adasum_formula.h"
#include "support/catch.h"

namespace roundel::test {
namespace {

TEST_CASE("Adasum of CUDA tensors goes through the host, a chunk at a time") {
  run_gpu_job({.ranks = 3}, [](GpuRank& self) {
    // Each rank's share of the first is longer than a chunk.
    std::vector inputs{adasum_inputs(self.size, 300001), adasum_inputs(self.size, 37)};
    for (auto& by_rank : inputs) std::ranges::fill(by_rank[1], 0);
    if (self.rank != 1) {
      const Tensor large = self.upload(inputs[0][self.rank], DType::float64);
      const Tensor strided = self.upload(inputs[1][self.rank], DType::float64, 1, 2);
      self.submit({.operands = {in_place(large), in_place(strided)},
                   .op = ReduceOp::adasum,
                   .prescale = 4,
                   .postscale = 0.25})
          .wait();
      EXPECT(are_within(1e-11, self.download(large), adasum_of(inputs[0])));
      EXPECT(are_within(1e-11, self.download(strided), adasum_of(inputs[1])));
    }
    self.runtime.join(0);
  });
}

}  // namespace
}  // namespace roundel::test
