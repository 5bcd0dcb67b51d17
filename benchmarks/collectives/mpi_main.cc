// `roundel-bench --baseline mpi`: the MPI library's own collectives at their best, which is with
// MPI_THREAD_SINGLE, each rank bound to a core, and Roundel not started.
#include <mpi.h>
#include <sched.h>

#include <climits>

#include "base/dtype.h"
#include "base/errors.h"
#include "library.h"

namespace roundel::bench {
namespace {

MPI_Datatype mpi_type(DType dtype) {
  switch (dtype) {
    case DType::float32: return MPI_FLOAT;
    case DType::float64: return MPI_DOUBLE;
    case DType::int8: return MPI_INT8_T;
    case DType::int16: return MPI_INT16_T;
    case DType::int32: return MPI_INT32_T;
    case DType::int64: return MPI_INT64_T;
    case DType::uint8: return MPI_UINT8_T;
    case DType::uint16: return MPI_UINT16_T;
    case DType::uint32: return MPI_UINT32_T;
    case DType::uint64: return MPI_UINT64_T;
    default: reject("MPI has no {}", name_of(dtype));
  }
}

MPI_Op mpi_op(ReduceOp op) {
  if (op == ReduceOp::average) reject("MPI has no average");
  if (op == ReduceOp::min || op == ReduceOp::max) return op == ReduceOp::min ? MPI_MIN : MPI_MAX;
  return op == ReduceOp::sum ? MPI_SUM : MPI_PROD;
}

void bind_to_core(int rank) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  int skip = rank % CPU_COUNT(&allowed);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && skip-- != 0) CPU_CLR(core, &allowed);
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
}

class MpiBaseline final : public Library {
 public:
  explicit MpiBaseline(const Options& options)
      : options_(options), type_(mpi_type(options.dtype)), op_(mpi_op(options.op)) {
    if (options.largest / size_of(options.dtype) > INT_MAX) reject("MPI counts end at {}", INT_MAX);
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(world_, &rank_);
    MPI_Comm_size(world_, &size_);
    bind_to_core(rank_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  Memory& memory() override { return memory_; }

  void run(const Call& call) override {
    const int root = options_.root;
    const auto count = static_cast<int>(std::min(call.input_count, call.output_count));
    const void* in = call.in_place ? MPI_IN_PLACE : call.input;
    const void* rooted_in = rank_ == root ? in : call.input;
    void* out = call.output;
    switch (options_.collective) {
      case Collective::allreduce: MPI_Allreduce(in, out, count, type_, op_, world_); break;
      case Collective::allgather: MPI_Allgather(in, count, type_, out, count, type_, world_); break;
      case Collective::alltoall:
        MPI_Alltoall(in, count / size_, type_, out, count / size_, type_, world_);
        break;
      case Collective::reducescatter:
        MPI_Reduce_scatter_block(in, call.in_place ? call.input : out, count, type_, op_, world_);
        break;
      case Collective::reduce: MPI_Reduce(rooted_in, out, count, type_, op_, root, world_); break;
      case Collective::gather:
        MPI_Gather(rooted_in, count, type_, out, count, type_, root, world_);
        break;
      case Collective::scatter:
        MPI_Scatter(call.input, count, type_, call.in_place && rank_ == root ? MPI_IN_PLACE : out,
                    count, type_, root, world_);
        break;
      case Collective::broadcast:
        if (rank_ == root && !call.in_place)
          std::memcpy(out, call.input, count * size_of(options_.dtype));
        MPI_Bcast(out, count, type_, root, world_);
        break;
      case Collective::barrier: MPI_Barrier(world_); break;
      default:
        MPI_Sendrecv(in, count, type_, (rank_ + 1) % size_, 0, out, count, type_,
                     (rank_ + size_ - 1) % size_, 0, world_, MPI_STATUS_IGNORE);
    }
  }

  const std::byte* result(const Call& call) const override {
    return call.in_place && options_.collective == Collective::reducescatter ? call.input
                                                                             : call.output;
  }

  double sum(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, world_);
    return value;
  }

 private:
  const Options& options_;
  MPI_Datatype type_;
  MPI_Op op_;
  MPI_Comm world_ = MPI_COMM_WORLD;
  Memory memory_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace
}  // namespace roundel::bench

int main(int argc, char** argv) {
  try {
    const roundel::bench::Options options = roundel::bench::parse_options(argc, argv);
    roundel::bench::MpiBaseline library(options);
    const int status = run_benchmark(options, library);
    MPI_Finalize();
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "roundel-bench: %s\n", error.what());
    return 1;
  }
}
