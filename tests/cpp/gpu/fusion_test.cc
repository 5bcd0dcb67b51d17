// Runs the fusion kernels' code on the CPU, and compares it with an element-by-element reference.
#include <cstring>
#include <random>

#include "gpu/simulated_gpu.h"
#include "support/catch.h"

namespace roundel::test {
namespace {

using fusion::Direction;

/// Packs tensors of random sizes at random misalignments, then unpacks into blank ones. Whatever
/// lies between them must stay untouched.
template <class Scalar, class Wire, class Convert>
void check_round_trip(DType scalar, DType wire, double scale, Convert expected_wire) {
  std::minstd_rand random(7);
  constexpr std::uint32_t kPerTile = fusion::kTileBytes / sizeof(Scalar);
  std::vector<Scalar> tensors(16 * kPerTile);
  for (Scalar& value : tensors) value = static_cast<Scalar>(1 + (random() % 100));
  std::vector<Scalar> returned(tensors.size());
  std::vector<Scalar> expected_back = returned;
  std::vector<Wire> buffer(tensors.size());
  std::vector<Wire> expected = buffer;

  fusion::Batch pack{
      {buffer.data(), nullptr, scale, 0, 1, scalar, wire, Direction::pack}, 0, 0, {}};
  fusion::Batch unpack = pack;
  std::uint32_t source = 0;
  std::uint32_t target = 0;
  for (std::uint32_t i = 0; i < fusion::kMaxSegments; ++i) {
    const std::uint32_t count = i < 4 ? ((1 + (i % 2)) * kPerTile) + i - 1 : 1 + (random() % 40);
    source += random() % 17;
    target += random() % 17;
    pack.segments[i] = {&tensors[source], target, count, pack.tiles, i};
    unpack.segments[i] = {&returned[source], target, count, pack.tiles, i};
    pack.tiles += (count + kPerTile - 1) / kPerTile;
    for (std::uint32_t k = 0; k < count; ++k, ++source, ++target) {
      expected.at(target) = expected_wire(tensors.at(source));
      expected_back[source] = tensors[source];
    }
  }
  unpack.tiles = pack.tiles;
  unpack.segment_count = pack.segment_count = fusion::kMaxSegments;
  unpack.conversion.direction = Direction::unpack;
  unpack.conversion.scale = 1 / scale;

  run_kernel(pack);
  CHECK(std::memcmp(buffer.data(), expected.data(), buffer.size() * sizeof(Wire)) == 0);
  run_kernel(unpack);
  CHECK((returned == expected_back));
}

}  // namespace

TEST_CASE("Fusion kernels handle every alignment and edge") {
  check_round_trip<std::uint8_t, std::uint8_t>(DType::uint8, DType::uint8, 1,
                                               [](auto x) { return x; });
  check_round_trip<std::int16_t, std::int64_t>(DType::int16, DType::int64, -2,
                                               [](auto x) { return -2 * x; });
  check_round_trip<double, double>(DType::float64, DType::float64, 0.25,
                                   [](auto x) { return x / 4; });
  check_round_trip<float, float>(DType::float32, DType::float32, 2, [](auto x) { return 2 * x; });
  check_round_trip<float, Float16>(DType::float32, DType::float16, 0.5,
                                   [](auto x) { return Float16(x / 2); });
  check_round_trip<float, BFloat16>(DType::float32, DType::bfloat16, 4,
                                    [](auto x) { return BFloat16(4 * x); });
}

TEST_CASE("The strided kernel follows logical order from any start") {
  std::vector<std::uint32_t> tensor{0, 1, 2, 3, 4, 5};
  std::vector<std::uint32_t> buffer(5, 9);
  const fusion::Conversion conversion{buffer.data(), nullptr,        1, 0, 1, DType::uint32,
                                      DType::uint32, Direction::pack};
  // The transpose of a 2 x 3 matrix, with its rows reversed: 2 5, 1 4, 0 3.
  run_kernel(fusion::Strided{conversion, {&tensor[2], 1, 3, 0, 0}, 1, 2, {3, 2}, {-1, 3}});
  CHECK((buffer == std::vector<std::uint32_t>{9, 5, 1, 4, 9}));
}

}  // namespace roundel::test
