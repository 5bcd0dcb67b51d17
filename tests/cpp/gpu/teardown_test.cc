// Cancelling operations on CUDA tensors, and closing their process sets.
#include <thread>

#include "gpu/gpu_job.h"
#include "support/catch.h"

namespace roundel::test {
namespace {

TEST_CASE("A cancelled operation copies its CUDA tensor in stream order") {
  run_gpu_job({}, [](GpuRank& self) {
    for (const int stride : {1, 3}) {
      std::promise<void> release = self.hold_stream();
      const Tensor tensor = self.upload(pattern(self.rank, 100), DType::float32, 0, stride);
      const Request request{.operands = {in_place(tensor)}, .name = "sum", .op = ReduceOp::sum};
      if (self.rank == 0) EXPECT(self.submit(request).cancel());
      release.set_value();
      self.runtime.run({.collective = Collective::barrier});
      if (self.rank == 1) EXPECT(self.run(request) == pattern_sum({0, 1}, 100));
      self.run({.operands = {in_place(self.upload({1}))}});
      if (self.rank == 0) EXPECT(self.download(tensor) == pattern(0, 100));
    }
  });
}

TEST_CASE("Closing a set frees its NCCL communicator, and lets launched collectives finish") {
  run_gpu_job({}, [](GpuRank& self) {
    for (int number = 0; number < 6; ++number) {
      const int set = self.runtime.open_process_set(number, {0, 1});
      const Tensor tensor = self.upload(pattern(self.rank, 100));
      const Request request{
          .operands = {in_place(tensor)}, .op = ReduceOp::sum, .process_set = set};
      self.submit(request).wait();
      if (self.rank == 1) {
        expect_error(ErrorCode::peer_lost, {"rank 0 (", "destroyed"}, [&] { self.run(request); });
      }
      self.runtime.close_process_set(set);
      EXPECT(self.download(tensor) == pattern_sum({0, 1}, 100));
    }
    while (self.gpu.nccl_destroys < self.gpu.nccl_starts) {
      self.runtime.close_process_set(
          self.runtime.open_process_set(self.runtime.new_process_set_number() + 8, {self.rank}));
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    self.runtime.run({.collective = Collective::barrier});
  });
}

}  // namespace
}  // namespace roundel::test
