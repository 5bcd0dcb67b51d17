// The check for NaNs and Infs, on every path that a reduction can take.
#include <cmath>
#include <limits>

#include "collectives/kernels/kernels.h"
#include "support/arrays.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

using Cause = NonFinite::Cause;
constexpr double kSomeNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kSomeInf = std::numeric_limits<double>::infinity();

/// Ones, but for one value.
Array ones_but(DType dtype, std::int64_t count, std::int64_t place, double value,
               std::int64_t stride = 1) {
  Values values(count, 1);
  values[place] = value;
  return {dtype, {count}, values, {stride}};
}

Request recorded_sum(std::vector<Operand> operands) {
  return {
      .operands = std::move(operands), .op = ReduceOp::sum, .on_non_finite = OnNonFinite::record};
}

bool blames(const Handle& handle, Cause cause, int rank, std::size_t operand = 0) {
  handle.wait();
  const NonFinite* verdict = handle.non_finite();
  return verdict != nullptr && verdict->cause == cause && verdict->rank == rank &&
         verdict->operand == operand;
}

/// One host, and hosts with one rank and with several, under each algorithm.
void on_every_reduction_path(const RankBody& body) {
  run_job({.ranks = 3, .settings = {{"ROUNDEL_ALLREDUCE", "one_shot"}}}, body);
  run_job({.ranks = 3, .settings = {{"ROUNDEL_ALLREDUCE", "two_shot"}}}, body);
  for (const std::string algorithm : {"direct", "doubling", "halving"}) {
    for (const std::string layout : {"aba", "abcdd"}) {
      on_hosts(layout, body,
               {{"ROUNDEL_CROSS_ALLREDUCE", algorithm}, {"ROUNDEL_CHUNK_BYTES", "4K"}});
    }
  }
}

TEST_CASE("A checked reduction stops short of the first result that rounds to an Inf") {
  const auto [dtype, largest, half_step] =
      GENERATE(table<DType, double, double>({{DType::float16, 65504, 16},
                                             {DType::bfloat16, 0x1.fep127, 0x1p119},
                                             {DType::float32, 0x1.fffffep127, 0x1p103},
                                             {DType::float64, 0x1.fffffffffffffp1023, 0x1p970}}));
  constexpr std::int64_t kCount = 75;
  for (std::int64_t place = 0; place < kCount; ++place) {
    for (const bool overflows : {false, true}) {
      const Array sum = ones_but(dtype, kCount, place, -largest);
      const Array more = ones_but(dtype, kCount, place, overflows ? -half_step : -half_step / 2);
      auto* data = static_cast<std::byte*>(sum.tensor().data);
      const std::array<const std::byte*, 2> sources{data,
                                                    static_cast<std::byte*>(more.tensor().data)};
      const std::int64_t done = reduce_while_finite(dtype, {}, sources, kCount, data, nullptr);
      REQUIRE((overflows ? done <= place : done == kCount));
      REQUIRE(sum.values()[place] == -largest);
      reduce(dtype, {}, sources, kCount, data);
      REQUIRE(all_finite(dtype, data, kCount) == std::isfinite(sum.values()[place]));
    }
  }
}

TEST_CASE("Every rank learns whose input was not finite, and gets the whole result") {
  on_every_reduction_path([](Runtime& runtime) {
    for (int culprit = 0; culprit < runtime.size(); ++culprit) {
      for (const std::int64_t count : {5, 2500}) {
        const std::int64_t place = (count - 1) * culprit / (runtime.size() - 1);
        const double value = runtime.rank() == culprit ? -kSomeInf : 1;
        const Array data = ones_but(DType::float32, count, place, value, 1 + (culprit % 2));
        Request request = recorded_sum({in_place(data.tensor())});
        request.collective = Collective::reducescatter;
        request.operands[0].output.reset();
        EXPECT(blames(runtime.run(request), Cause::input, culprit));
        request.collective = Collective::reduce;
        EXPECT(blames(runtime.run(request), Cause::input, culprit));

        EXPECT(blames(runtime.run(recorded_sum({in_place(data.tensor())})), Cause::input, culprit));
        Values expected(count, runtime.size());
        expected[place] = -kSomeInf;
        EXPECT(data.values() == expected);
      }
    }
  });
}

TEST_CASE("The check tells a bad input from an overflow, and says which stage overflowed") {
  on_every_reduction_path([](Runtime& runtime) {
    for (const std::int64_t count : {3, 1500}) {
      const auto run = [&](DType dtype, double usual, double of_rank_1, const auto& adjust) {
        const Array data =
            ones_but(dtype, count, count - 1, runtime.rank() == 1 ? of_rank_1 : usual);
        Request request = recorded_sum({in_place(data.tensor())});
        adjust(request);
        return runtime.run(request);
      };
      const auto plain = [](Request&) {};
      const auto compressed = [](Request& request) { request.compression = Compression::fp16; };
      EXPECT(blames(run(DType::float16, 4e4, 4e4, plain), Cause::overflow, -1));
      const auto quantized = [](Request& request) { request.compression = Compression::int8; };
      const Handle large = run(DType::float32, 1, 1e5, compressed);
      EXPECT(runtime.local_size() < runtime.size() ? blames(large, Cause::cast, 1)
                                                   : !large.non_finite());
      EXPECT(blames(run(DType::float32, 1, kSomeInf, quantized), Cause::input, 1));
      EXPECT(blames(run(DType::float32, 3e38, 3e38, quantized), Cause::overflow, -1));
      EXPECT(blames(run(DType::float32, 1e5, kSomeNan, compressed), Cause::input, 1));
      EXPECT(blames(run(DType::float32, 1, 1e30, [](Request& r) { r.prescale = 1e10; }),
                    Cause::prescale, 1));
      EXPECT(blames(run(DType::float32, 1, 1e30, [](Request& r) { r.postscale = 1e10; }),
                    Cause::overflow, -1));
      EXPECT(blames(run(DType::float64, 1, kSomeNan, [](Request& r) { r.op = ReduceOp::adasum; }),
                    Cause::input, 1));
      EXPECT(!run(DType::float16, 4e4, 4e4, [](Request& r) {
                r.op = ReduceOp::average;
              }).non_finite());
      EXPECT(
          !run(DType::float32, kSomeInf, 1, [](Request& r) { r.op = ReduceOp::min; }).non_finite());
    }
  });
}

TEST_CASE("Among fused operations, only those with a NaN fail") {
  const RankBody body = [](Runtime& runtime) {
    const bool is_last = runtime.rank() == runtime.size() - 1;
    const Array good = ones_but(DType::float32, 700, 0, 1);
    const Array whole = ones_but(DType::int32, 9, 0, 1);
    const Array bad = ones_but(DType::float32, 700, 699, is_last ? kSomeNan : 1);
    const Array worse = ones_but(DType::float64, 3, 0, kSomeNan);
    const auto submit = [&](std::string name, std::vector<Operand> operands) {
      return runtime.submit({.operands = std::move(operands), .name = std::move(name)});
    };
    const Handle before = submit("before", {{good.tensor()}});
    const Handle group =
        submit("group", {{whole.tensor()}, {good.tensor()}, {bad.tensor()}, {worse.tensor()}});
    const Handle after = submit("after", {{good.tensor()}});
    const std::string rank = "the input of rank " + std::to_string(runtime.size() - 1) + " holds";
    expect_error(ErrorCode::non_finite, {"tensor 2 of allreduce 'group'", rank},
                 [&] { group.wait(); });
    EXPECT(group.non_finite()->operand == 2);
    EXPECT(result_of(before) == good.values() && result_of(after) == good.values());
    EXPECT(!before.non_finite() && !after.non_finite());
  };
  for (const int ranks : {1, 4}) {
    on_each_transport(ranks, body, {kLongBatchDelay, {"ROUNDEL_CHECK_FINITE", "raise"}});
  }
}

TEST_CASE("A request can overrule the setting, if it does so on all ranks") {
  run_job({.ranks = 5, .settings = {{"ROUNDEL_CHECK_FINITE", "raise"}}}, [](Runtime& runtime) {
    const auto run = [&](OnNonFinite action, bool is_bad) {
      const Array data(DType::float32, {1}, {is_bad ? kSomeNan : 1});
      return runtime.run({.operands = {in_place(data.tensor())}, .on_non_finite = action});
    };
    for (int repeat = 0; repeat < 3; ++repeat) {  // A cached operation could take the fast path.
      expect_error(ErrorCode::non_finite, {"the input of ranks 1 and 3 holds"},
                   [&] { run(OnNonFinite::as_configured, runtime.rank() % 2 == 1); });
    }
    expect_error(ErrorCode::non_finite, {"ranks 0, 1, 2 and others"},
                 [&] { run(OnNonFinite::raise, true); });
    EXPECT(!run(OnNonFinite::ignore, true).non_finite());
    expect_error(ErrorCode::mismatch, {"NaN and Inf is record on rank", "raise on rank"}, [&] {
      run(runtime.rank() == 0 ? OnNonFinite::record : OnNonFinite::raise, false);
    });
    expect_error(ErrorCode::invalid_argument, {"on_non_finite"},
                 [&] { run(OnNonFinite{9}, false); });
  });
}

TEST_CASE("The NaN check names a global rank, and never one that has joined") {
  on_every_reduction_path([](Runtime& runtime) {
    const int set = runtime.add_process_set({1, 2});
    for (const int process_set : {set, kWorld}) {
      // In the global set, rank 1 has joined, and reduces a share to which it contributes nothing.
      if (runtime.rank() == (process_set == set ? 0 : 1)) continue;
      if (process_set == set && runtime.rank() > 2) continue;
      for (const std::int64_t place : {0, 1200, 2499}) {
        const Array data =
            ones_but(DType::float32, 2500, place, runtime.rank() == 2 ? kSomeNan : 1);
        Request request = recorded_sum({in_place(data.tensor())});
        request.process_set = process_set;
        EXPECT(blames(runtime.run(request), Cause::input, 2));
      }
    }
    runtime.join();
  });
}

}  // namespace
}  // namespace roundel::test
