#include <limits>

#include "gpu/gpu_job.h"
#include "support/catch.h"

namespace roundel::test {
namespace {

constexpr double kGpuNan = std::numeric_limits<double>::quiet_NaN();

TEST_CASE("Every rank learns of a NaN or Inf that any rank's fusion kernels find") {
  const auto [name, value] =
      GENERATE(table<std::string, std::string>({{"ROUNDEL_GPU_BACKEND", "nccl"},
                                                {"ROUNDEL_GPU_BACKEND", "host"},
                                                {"ROUNDEL_GPU_ALLREDUCE", "hierarchical"}}));
  const SettingValues settings{{name, value}, {"ROUNDEL_CHECK_FINITE", "raise"}};
  run_gpu_job({.ranks = 4, .settings = settings, .hosts = 2}, [](GpuRank& self) {
    const auto with = [&](double of_rank_2) {
      return Operand{self.upload({1, 1, 1, self.rank == 2 ? of_rank_2 : 1})};
    };
    const auto fails = [&](std::string_view phrase, const Request& request) {
      expect_error(ErrorCode::non_finite, {phrase}, [&] { self.run(request); });
    };
    for (const Collective collective :
         {Collective::allreduce, Collective::reduce, Collective::reducescatter}) {
      fails("'pair' is not finite: the input of rank 2 holds",
            {.collective = collective, .operands = {with(1), with(kGpuNan)}, .name = "pair"});
    }
    fails("rank 2 is finite, but overflowed when it was compressed to float16",
          {.operands = {with(1e5)}, .op = ReduceOp::max, .compression = Compression::fp16});
    fails("their average overflowed float16",
          {.operands = {with(1e6)}, .compression = Compression::fp16});
    fails("the input of rank 2 holds",
          {.operands = {with(kGpuNan)}, .compression = Compression::int8});
    fails("rank 2 is finite, but overflowed float32 when it was prescaled",
          {.operands = {with(1e30)}, .prescale = 1e10});
    fails("all inputs are finite", {.operands = {with(1e30)}, .postscale = 1e10});
    fails("their sum overflowed float16",
          {.operands = {{self.upload({60000}, DType::float16)}}, .op = ReduceOp::sum});
    fails("the input of rank 2 holds", {.operands = {with(kGpuNan)}, .op = ReduceOp::adasum});

    const Handle good = self.submit({.operands = {with(5)}, .name = "good"});
    const Handle bad = self.submit({.operands = {with(1), with(kGpuNan)}, .name = "bad"});
    expect_error(ErrorCode::non_finite, {"tensor 1 of"}, [&] { bad.wait(); });
    EXPECT(bad.non_finite()->rank == 2 && bad.non_finite()->operand == 1);
    good.wait();
    EXPECT(self.download(*good.output()) == Values{1, 1, 1, 2});
  });
}

TEST_CASE("Each rank warns once of a run of bad reductions, even one that has joined") {
  const std::string log =
      run_gpu_job({.ranks = 3, .settings = {{"ROUNDEL_CHECK_FINITE", "warn"}}}, [](GpuRank& self) {
        for (int step = 0; step < 5 && self.rank != 0; ++step) {
          const double value = self.rank == 1 && step > 0 ? kGpuNan : 1;
          self.run({.operands = {{self.upload({value})}}, .name = "step" + std::to_string(step)});
        }
        self.runtime.join(0);
      });
  INFO(log);
  CHECK(occurrences(log, "is not finite") == 3);
  CHECK(occurrences(log, "allreduce 'step1' is not finite: the input of rank 1 holds") == 3);
}

}  // namespace
}  // namespace roundel::test
