#include "support/adasum_formula.h"
#include "support/arrays.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

Request adasum_request(std::vector<Operand> operands) {
  return {.operands = std::move(operands), .op = ReduceOp::adasum};
}

TEST_CASE("Adasum follows its formula, for each tensor by itself") {
  const RankBody body = [](Runtime& runtime) {
    const std::vector<std::tuple<DType, std::int64_t, double>> cases{
        {DType::float64, 1100, 1e-13}, {DType::float64, 1, 1e-13}, {DType::float64, 0, 0},
        {DType::float32, 601, 1e-6},   {DType::float16, 70, 4e-3}, {DType::bfloat16, 33, 3e-2}};
    std::vector<Array> arrays;
    std::vector<Operand> operands;
    for (const auto& [dtype, count, tolerance] : cases) {
      const Values own = adasum_inputs(runtime.size(), count)[runtime.rank()];
      arrays.emplace_back(dtype, Dims{count}, own, Dims{1 + (runtime.rank() % 2)});
      operands.push_back(in_place(arrays.back().tensor()));
    }
    Request request = adasum_request(operands);
    request.prescale = 4;
    request.postscale = 0.25;
    runtime.run(request);
    for (std::size_t index = 0; const auto& [dtype, count, tolerance] : cases) {
      const Values expected = adasum_of(adasum_inputs(runtime.size(), count));
      EXPECT(are_within(tolerance, arrays[index++].values(), expected));
    }
  };
  on_all_sizes(body);
  run_job({.ranks = 11}, body);
}

TEST_CASE("Adasum gives the same bits on all ranks, fused or not") {
  run_job({.ranks = 3}, [](Runtime& runtime) {
    constexpr std::int64_t kCount = 60001;  // Longer than a window, so fusion moves the boundaries.
    const auto inputs = adasum_inputs(runtime.size(), kCount);
    Values own = inputs[runtime.rank()];
    for (double& value : own) value /= 3;  // So that the order of summation affects the result.
    const Array data(DType::float64, {kCount}, own);
    const Array other(DType::float64, {777}, Values(777, runtime.rank()));
    const Handle alone = runtime.run(adasum_request({{data.tensor()}}));
    const Handle fused = runtime.run(adasum_request({{other.tensor()}, {data.tensor()}}));
    Values result = result_of(alone);
    EXPECT(result == values_of(*fused.output(1)));
    EXPECT(result == result_of(runtime.run(
                         {.collective = Collective::broadcast, .operands = {{*alone.output()}}})));
    for (double& value : result) value *= 3;
    EXPECT(are_within(1e-11, result, adasum_of(inputs)));
  });
}

TEST_CASE("In Adasum, a rank that has joined counts as zeros") {
  on_each_transport(4, [](Runtime& runtime) {
    auto inputs = adasum_inputs(runtime.size(), 300);
    inputs[1].assign(300, 0);
    if (runtime.rank() != 1) {
      const Array data(DType::float64, {300}, inputs[runtime.rank()]);
      const Values result = result_of(runtime.run(adasum_request({{data.tensor()}})));
      EXPECT(are_within(1e-13, result, adasum_of(inputs)));
    }
    runtime.join();
  });
}

TEST_CASE("Adasum refuses integers and reducescatter") {
  run_job({.ranks = 1}, [](Runtime& runtime) {
    const Array integers(DType::int32, {2});
    expect_error(ErrorCode::invalid_argument, {"Adasum needs floating-point tensors, not int32"},
                 [&] { runtime.run(adasum_request({{integers.tensor()}})); });
    const Array floats(DType::float32, {2});
    Request request = adasum_request({{floats.tensor()}});
    request.collective = Collective::reducescatter;
    expect_error(ErrorCode::unsupported, {"reducescatter", "use an allreduce"},
                 [&] { runtime.run(request); });
  });
}

}  // namespace
}  // namespace roundel::test
