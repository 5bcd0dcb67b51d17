#include "support/arrays.h"

#include <cmath>
#include <cstring>

#include "base/dtype.h"

namespace roundel::test {
namespace {

int mantissa_bits(DType half) { return half == DType::float16 ? 10 : 7; }
int exponent_bias(DType half) { return half == DType::float16 ? 15 : 127; }

std::int64_t elements_in(const Dims& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

std::byte* locate_scalar(const Tensor& tensor, std::int64_t index) {
  const int parts = scalars_per_element(tensor.dtype);
  std::int64_t offset = index;
  if (!tensor.strides.empty()) {
    offset = index % parts;
    index /= parts;
    for (std::size_t d = tensor.shape.size(); d-- > 0; index /= tensor.shape[d]) {
      offset += (index % tensor.shape[d]) * tensor.strides[d] * parts;
    }
  }
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype)) / parts;
  return static_cast<std::byte*>(tensor.data) + (offset * size);
}

template <class T>
T read_as(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write_as(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof value);
}

}  // namespace

double decode_half(DType half, std::uint16_t bits) {
  const int width = mantissa_bits(half);
  const int exponent = (bits & 0x7fff) >> width;
  const int mantissa = bits & ((1 << width) - 1);
  double magnitude = std::ldexp(mantissa + (exponent > 0 ? 1 << width : 0),
                                std::max(exponent, 1) - exponent_bias(half) - width);
  if (exponent == (2 * exponent_bias(half)) + 1) magnitude = mantissa == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

std::uint16_t encode_half(DType half, double value) {
  if (std::isnan(value)) return 0x7fff;
  const int width = mantissa_bits(half);
  const int bias = exponent_bias(half);
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  int bits = ((2 * bias) + 1) << width;
  if (exponent <= bias) {
    const double units = std::nearbyint(std::ldexp(std::fabs(value), width - exponent));
    bits = ((exponent + bias - 1) << width) + static_cast<int>(units);
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

double load_scalar(DType scalar, const std::byte* from) {
  if (scalar == DType::float32) return read_as<float>(from);
  if (scalar == DType::float64) return read_as<double>(from);
  if (is_float(scalar)) return decode_half(scalar, read_as<std::uint16_t>(from));
  std::uint64_t bits = 0;
  std::memcpy(&bits, from, size_of(scalar));
  if (scalar > DType::int64) return static_cast<double>(bits);
  const std::size_t unused = 64 - (8 * size_of(scalar));
  return static_cast<double>(static_cast<std::int64_t>(bits << unused) >> unused);
}

void store_scalar(DType scalar, double value, std::byte* to) {
  if (scalar == DType::float32) {
    write_as(static_cast<float>(value), to);
  } else if (scalar == DType::float64) {
    write_as(value, to);
  } else if (is_float(scalar)) {
    write_as(encode_half(scalar, value), to);
  } else {
    const auto whole = static_cast<std::int64_t>(value);
    std::memcpy(to, &whole, size_of(scalar));
  }
}

Values values_of(const Tensor& tensor) {
  Values values(elements_in(tensor.shape) * scalars_per_element(tensor.dtype));
  std::int64_t index = 0;
  for (double& value : values) {
    value = load_scalar(scalar_type(tensor.dtype), locate_scalar(tensor, index++));
  }
  return values;
}

void fill(const Tensor& tensor, const Values& values) {
  std::int64_t index = 0;
  for (const double value : values) {
    store_scalar(scalar_type(tensor.dtype), value, locate_scalar(tensor, index++));
  }
}

Array::Array(DType dtype, const Dims& shape, const Values& values, const Dims& strides)
    : tensor_{nullptr, dtype, shape, strides} {
  std::int64_t lowest = 0;
  std::int64_t highest = elements_in(shape) - 1;
  if (!strides.empty() && highest >= 0) {
    highest = 0;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      (strides[d] < 0 ? lowest : highest) += (shape[d] - 1) * strides[d];
    }
  }
  memory_ = std::make_shared<std::vector<std::byte>>((highest - lowest + 1) * size_of(dtype));
  tensor_.data = memory_->data() + (-lowest * size_of(dtype));
  fill(tensor_, values);
}

Request sum_request(double value, std::string name, int process_set) {
  const Array input(DType::float64, {1}, {value});
  Request request{.name = std::move(name), .op = ReduceOp::sum, .process_set = process_set};
  request.operands.push_back({input.tensor()});
  request.keep_alive = input.memory();
  return request;
}

Values result_of(const Handle& handle) {
  handle.wait();
  return values_of(*handle.output());
}

void barrier(Runtime& runtime, int process_set) {
  runtime.run({.collective = Collective::barrier, .process_set = process_set});
}

}  // namespace roundel::test
