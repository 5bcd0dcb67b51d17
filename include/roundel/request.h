#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "roundel/error.h"
#include "roundel/tensor.h"

namespace roundel {

/// A "row" is one index of a tensor's first dimension.
enum class Collective : std::uint8_t {
  allreduce,      ///< Every rank gets the reduction of all inputs.
  allgather,      ///< Every rank gets all ranks' rows, in rank order. Row counts may differ.
  broadcast,      ///< Every rank gets the root's input.
  alltoall,       ///< Member i gets `splits[i]` rows from each rank.
  reducescatter,  ///< Each rank gets a share of the reduction's rows; low ranks get the odd ones.
  barrier,        ///< Completes once every rank has submitted it. It has no operands.
  reduce,         ///< An allreduce whose result only the root gets.
  gather,         ///< An allgather whose result only the root gets.
  scatter,        ///< Deals the root's rows. Elsewhere the input only shows what a row is like.
  send,           ///< Gives the input to rank `root`.
  receive,        ///< Takes what rank `root` sends, which must look like the input.
};

/// The values are Horovod's. `adasum` adds what is orthogonal in the ranks' tensors and averages
/// what is parallel. It takes floats, in an allreduce or a reduce.
enum class ReduceOp : std::uint8_t { average, sum, adasum, min, max, product };

/// How float32 tensors cross between hosts during a reduction. Other tensors are unaffected, and so
/// is a process set on one host. `int8` takes a sum or an average, in an allreduce or a reduce.
enum class Compression : std::uint8_t { none, fp16, bf16, int8 };

/// Error feedback for `Compression::int8`: what rounding has kept from one reduction of a tensor is
/// added to the next. Both tensors are contiguous bfloat16 with as many elements as the input, on
/// its device. They start as zeros, and may be the same memory; with two, a step can be undone.
struct Residual {
  Tensor before;
  Tensor after;
  /// Multiplies `before`: the loss scale now, divided by the one under which that was written.
  double factor = 1.0;
};

struct Operand {
  Tensor input;
  /// Left empty, it comes from `Hooks::allocate_output`, or else from the runtime.
  std::optional<Tensor> output{};
};

inline Operand in_place(const Tensor& tensor) { return {tensor, tensor}; }

/// How a framework plugs in. A hook runs on whichever thread is advancing operations, so it should
/// be quick. It may submit requests, but not wait for them.
struct Hooks {
  /// Polled until it returns true. Inputs are not read before that.
  std::function<bool()> input_ready{};
  /// Returns dense memory, on the input's device, for the output of operand `index`.
  std::function<void*(std::size_t index, DType dtype, const Dims& shape)> allocate_output{};
  /// Called once, when the outputs are written (`error` is null) or the operation has failed.
  std::function<void(const Error* error)> completed{};
};

/// What a reduction does if its result holds a NaN or an Inf. All members must ask for the same.
/// The outputs are written in any case.
enum class OnNonFinite : std::uint8_t {
  as_configured,  ///< What ROUNDEL_CHECK_FINITE says.
  ignore,         ///< It is not checked.
  record,         ///< `Handle::non_finite` gives the verdict, as it does for the next two.
  warn,           ///< The verdict is logged.
  raise,          ///< The operation fails with `ErrorCode::non_finite`.
};

/// Why a reduction's result holds a NaN or an Inf. All members get the same verdict.
struct NonFinite {
  /// If several apply, the first is given.
  enum class Cause : std::uint8_t {
    input,     ///< A rank's input held one.
    cast,      ///< A rank's finite input overflowed the type that it was compressed to.
    prescale,  ///< A rank's finite input overflowed when it was prescaled.
    overflow,  ///< The reduction itself overflowed, or its postscaling.
  };

  Cause cause = Cause::overflow;
  /// The request's first operand with such a result.
  std::size_t operand = 0;
  /// The lowest rank of the job to which the cause applies, or -1 for an overflow.
  int rank = -1;
  std::string message{};
};

/// The process set of all ranks.
inline constexpr int kWorld = 0;

struct Request {
  Collective collective = Collective::allreduce;
  /// Several operands make a group, which is matched and completed as one.
  std::vector<Operand> operands{};
  /// Requests match across ranks by name. Unnamed ones match by order within their process set.
  std::string name{};
  ReduceOp op = ReduceOp::average;
  double prescale = 1.0;
  double postscale = 1.0;
  Compression compression = Compression::none;
  /// The root, or the other end of a send or receive. Always a rank of the whole job.
  int root = 0;
  /// Rows for each member, in an alltoall or scatter. Empty means an even share.
  std::vector<std::int64_t> splits{};
  int process_set = kWorld;
  /// For CUDA tensors: the `cudaStream_t` on which the inputs are produced.
  void* stream = nullptr;
  Hooks hooks{};
  /// Held until nothing, a GPU included, uses the tensors. Like the hooks, it is destroyed inside
  /// one of the program's own calls, never on the coordinator's thread.
  std::shared_ptr<void> keep_alive{};
  OnNonFinite on_non_finite = OnNonFinite::as_configured;
  /// One for each operand, or none. Ranks need not agree on that. One without data is skipped.
  std::vector<Residual> residuals{};
};

}  // namespace roundel
