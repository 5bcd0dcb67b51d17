#include "base/layout.h"

#include <numeric>
#include <random>

#include "base/dtype.h"
#include "support/arrays.h"
#include "support/catch.h"
#include "support/job.h"

namespace roundel::test {
namespace {

Tensor tensor_with(const Dims& shape, const Dims& strides) {
  return {nullptr, DType::float32, shape, strides};
}

TEST_CASE("Contiguity ignores dimensions of size one, and empty tensors are contiguous") {
  CHECK(is_contiguous(tensor_with({2, 3}, {})));
  CHECK(is_contiguous(tensor_with({2, 1, 3}, {3, 99, 1})));
  CHECK(is_contiguous(tensor_with({2, 0, 3}, {7, 7, 7})));
  CHECK_FALSE(is_contiguous(tensor_with({2, 3}, {4, 1})));
  CHECK_FALSE(is_contiguous(tensor_with({3}, {-1})));
  CHECK_FALSE(is_contiguous(tensor_with({3}, {0})));
}

TEST_CASE("Only a tensor without gaps or overlaps has a dense permutation") {
  CHECK(to_string(dense_permutation(tensor_with({2, 3, 4, 5}, {60, 1, 15, 3}))) == "[0, 2, 3, 1]");
  CHECK(dense_permutation(tensor_with({2, 3}, {3, 1})).empty());
  CHECK(dense_permutation(tensor_with({2, 3}, {1, 3})).empty());
  CHECK(dense_permutation(tensor_with({2, 2}, {1, 1})).empty());
  CHECK(dense_permutation(tensor_with({2, 3}, {-1, 2})).empty());
}

TEST_CASE("Any range of a strided tensor is gathered and scattered in logical order") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 150; ++trial) {
    const DType dtype = std::array{DType::int16, DType::float64, DType::complex64}[trial % 3];
    Dims shape{2};
    for (auto more = random() % 6; more > 0; --more) {
      shape.push_back(1 + static_cast<std::int64_t>(random() % 3));
    }
    Dims order = shape;
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    Dims strides = shape;
    std::int64_t span = 1;
    for (const std::int64_t d : order) {
      span += random() % 3 == 0 ? 1 : 0;
      strides[d] = random() % 4 == 0 ? -span : span;
      span *= shape[d];
    }
    Values values(element_count(shape) * scalars_per_element(dtype));
    std::iota(values.begin(), values.end(), 1);
    const auto first = static_cast<std::int64_t>(random() % values.size());
    const auto count = static_cast<std::int64_t>(1 + (random() % (values.size() - first)));
    INFO(to_string(shape) << " by " << to_string(strides) << ": " << count << " from " << first);

    const Array source(dtype, shape, values, strides);
    const StridedLayout layout(source.tensor());
    const Array range(scalar_type(dtype), {count});
    layout.gather(static_cast<std::byte*>(source.tensor().data), first, count,
                  range.memory()->data());
    REQUIRE(range.values() == Values(values.begin() + first, values.begin() + first + count));

    const Array target(dtype, shape, {}, strides);
    layout.scatter(static_cast<std::byte*>(target.tensor().data), first, count,
                   range.memory()->data());
    std::fill(values.begin(), values.begin() + first, 0);
    std::fill(values.begin() + first + count, values.end(), 0);
    REQUIRE(target.values() == values);
  }
}

TEST_CASE("Positions in an expanded tensor go beyond 32 bits") {
  const Array expanded(DType::int16, {1L << 33, 3}, {1, 2, 3}, {0, 1});
  const Array range(DType::int16, {4});
  StridedLayout(expanded.tensor())
      .gather(expanded.memory()->data(), (3L << 32) + 1, 4, range.memory()->data());
  CHECK(range.values() == Values{2, 3, 1, 2});
}

TEST_CASE("Sizes are 64-bit, and overflow is an error") {
  CHECK(byte_count(DType::complex128, {1L << 31, 4}) == 1L << 37);
  CHECK(element_count({}) == 1);
  CHECK(checked_add(INT64_MAX - 1, 1) == INT64_MAX);
  const auto overflows = [](const std::function<void()>& call) {
    expect_error(ErrorCode::invalid_argument, {"overflows"}, call);
  };
  overflows([] { checked_add(INT64_MAX, 1); });
  overflows([] { element_count({1L << 32, 1L << 31}); });
  overflows([] { byte_count(DType::float32, {1L << 61}); });
}

}  // namespace
}  // namespace roundel::test
