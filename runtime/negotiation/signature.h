#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"
#include "runtime/ops/operation.h"

namespace roundel {

/// What ranks must agree on about an operand.
struct TensorMeta {
  DType dtype = DType::float32;
  /// Where ranks may differ in their rows, the first dimension is -1.
  Dims shape;
  /// See `dense_permutation`. Ranks may differ in it; if they do not, memory order can be used.
  Dims permutation;
  /// In the whole shape, unless its rows are free.
  std::int64_t scalars = 0;
};

/// What ranks must agree on about an operation: enough for a joined rank to stand in for it.
struct Signature {
  /// A send and its receive are both written as the send.
  static void encode(const Operation& operation, int rank, Writer& writer);
  static Signature decode(std::string_view bytes);

  /// Such as "allreduce 'fc.weight'".
  std::string label() const;

  std::string name;
  Collective collective = Collective::barrier;
  Control control = Control::none;
  ReduceOp op = ReduceOp::sum;
  Compression compression = Compression::none;
  OnNonFinite on_non_finite = OnNonFinite::as_configured;
  bool on_gpu = false;
  bool is_bucket = false;
  int root = 0;
  double prescale = 1;
  double postscale = 1;
  /// In all operands, unless their rows are free.
  std::int64_t bytes = 0;
  /// The ranks of a process set that is added or removed.
  Dims ranks;
  std::vector<TensorMeta> tensors;
};

/// Says how two ranks' signatures differ, if they do in anything that matters.
std::optional<std::string> find_disagreement(const Signature& a, int rank_a, const Signature& b,
                                             int rank_b);

}  // namespace roundel
