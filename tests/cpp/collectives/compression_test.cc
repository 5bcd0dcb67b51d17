// The parts of int8 compression that the Python tests cannot reach. Those check the format itself.
#include <cmath>
#include <random>

#include "collectives/kernels/quantize.h"
#include "support/arrays.h"
#include "support/catch.h"
#include "support/layouts.h"
#include "support/targets.h"

namespace roundel::test {
namespace {

Values noise(std::int64_t count, int seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (double& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

Request int8_sum(std::vector<Operand> operands) {
  return {.operands = std::move(operands), .op = ReduceOp::sum, .compression = Compression::int8};
}

double largest_error(const Values& actual, const std::vector<int>& seeds, double times = 1) {
  Values errors = actual;
  for (const int seed : seeds) {
    const Values values = noise(std::ssize(actual), seed);
    for (std::size_t i = 0; i < values.size(); ++i) errors[i] -= times * values[i];
  }
  double largest = 0;
  for (const double error : errors)
    largest = std::abs(error) <= largest ? largest : std::abs(error);
  return largest;
}

TEST_CASE("Every instruction set quantizes alike, and stays within its arrays") {
  const std::int64_t count = GENERATE(1, 17, 256, 777);
  std::vector<std::vector<std::byte>> expected;
  on_every_target([&] {
    Values values = noise(count, 1);
    if (count > 300) values[300] = std::nan("");
    const Array floats(DType::float32, {count}, values);
    const Array residual(DType::bfloat16, {count}, noise(count, 2));
    const Array decoded(DType::float32, {count});
    auto* errors = static_cast<BFloat16*>(residual.tensor().data);
    std::vector<std::byte> partial(encoded_bytes(count));
    std::vector<std::byte> total(encoded_bytes(count));
    const std::array<const std::byte*, 1> addends{partial.data()};
    std::byte* data = floats.memory()->data();
    quantize({.values = data, .encoded = partial.data()}, count);
    quantize({data, {errors, errors, 0.3F}, addends, 0.7F, total.data(), data}, count);
    dequantize(total.data(), count, decoded.memory()->data());
    REQUIRE((*decoded.memory() == *floats.memory()));
    const std::vector outcome{partial, total, *floats.memory(), *residual.memory()};
    if (expected.empty()) expected = outcome;
    REQUIRE((outcome == expected));
  });
}

TEST_CASE("With a residual, the errors of int8 do not add up") {
  const RankBody body = [](Runtime& runtime) {
    constexpr std::int64_t kCount = 6001;
    constexpr int kSteps = 16;
    const Array input(DType::float32, {kCount}, noise(kCount, runtime.rank()), {2});
    const Array residual(DType::bfloat16, {kCount});
    Values total(kCount);
    for (int step = 0; step < kSteps; ++step) {
      Request request = int8_sum({{input.tensor()}});
      request.prescale = 2;
      request.postscale = 0.5;
      request.residuals = {{residual.tensor(), residual.tensor()}};
      std::ranges::transform(result_of(runtime.run(request)), total, total.begin(), std::plus());
    }
    // The error is at most half a step of each quantization, and does not grow with the steps. The
    // hosts' partials sum to less than 5 in magnitude, and so does the total.
    EXPECT(largest_error(total, {0, 1, 2, 3, 4}, kSteps) < 1.1 * (5 + 5) / 254);
  };
  on_hosts(GENERATE("abcde", "aabbb", "abcab"), body, {{"ROUNDEL_CHUNK_BYTES", "4K"}});
}

TEST_CASE("int8 works with joined ranks and hosts, with a root, and with a repeated tensor") {
  constexpr std::int64_t kCount = 3000;
  const RankBody body = [](Runtime& runtime) {
    const std::vector<int> active{1, 4, 5};
    if (std::ranges::count(active, runtime.rank()) > 0) {
      const Array tied(DType::float32, {kCount}, noise(kCount, runtime.rank()));
      Request request = int8_sum({{tied.tensor()}});
      request.collective = Collective::reduce;
      request.root = 4;
      const Handle handle = runtime.run(request);
      if (runtime.rank() == 4) EXPECT(largest_error(result_of(handle), active) < 6.0 / 254);
      runtime.run(int8_sum({in_place(tied.tensor()), in_place(tied.tensor())}));
      EXPECT(largest_error(tied.values(), active) < 6.0 / 254);
    }
    runtime.join();
  };
  on_hosts(GENERATE("aabbcc", "abcdef"), body, {{"ROUNDEL_CHUNK_BYTES", "4K"}});
}

TEST_CASE("A residual that does not match its tensor is refused") {
  run_job({.ranks = 1}, [](Runtime& runtime) {
    const Array input(DType::float32, {2, 3});
    const Array good(DType::bfloat16, {6});
    Request request = int8_sum({in_place(input.tensor())});
    const auto refuses = [&](std::string_view phrase, const Tensor& after, double factor = 1) {
      request.residuals = {{good.tensor(), after, factor}};
      expect_error(ErrorCode::invalid_argument, {phrase}, [&] { runtime.run(request); });
    };
    refuses("6 contiguous elements of bfloat16, but is float32", input.tensor());
    refuses("6 contiguous elements", Array(DType::bfloat16, {5}).tensor());
    refuses("6 contiguous elements", Array(DType::bfloat16, {6}, {}, {2}).tensor());
    refuses("must be finite", good.tensor(), 1e300);
    request.operands.push_back(request.operands[0]);
    refuses("1 residuals for 2 tensors", good.tensor());
    request.compression = Compression::bf16;
    refuses("only the compression int8", good.tensor());
  });
}

}  // namespace
}  // namespace roundel::test
