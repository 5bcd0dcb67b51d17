// Roundel as the library that the benchmark times.
#pragma once

#include "library.h"
#include "roundel/roundel.h"

namespace roundel::bench {

/// Blocking calls through the public interface, negotiation included.
class RoundelLibrary : public Library {
 public:
  RoundelLibrary(const Options& options, Runtime& runtime, Memory& memory)
      : options_(options), runtime_(runtime), memory_(memory) {}

  int rank() const override { return runtime_.rank(); }
  int size() const override { return runtime_.size(); }
  Memory& memory() override { return memory_; }

  void run(const Call& call) override {
    Request request{.collective = options_.collective,
                    .op = options_.op,
                    .root = options_.root,
                    .stream = memory_.stream()};
    if (request.collective != Collective::barrier) {
      Operand& operand = request.operands.emplace_back();
      describe(operand.input, call.input, call.input_count);
      describe(operand.output.emplace(), call.output, call.output_count);
    }
    if (request.collective != Collective::send) {
      runtime_.run(std::move(request));
      return;
    }
    request.root = (rank() + 1) % size();
    const Handle sent = runtime_.submit(request);
    request.collective = Collective::receive;
    request.root = (rank() + size() - 1) % size();
    runtime_.run(std::move(request));
    sent.wait();
  }

  double sum(double value) override {
    runtime_.run({.operands = {in_place({&value, DType::float64})}, .op = ReduceOp::sum});
    return value;
  }

 private:
  void describe(Tensor& tensor, std::byte* data, std::int64_t count) const {
    tensor.data = data;
    tensor.dtype = options_.dtype;
    tensor.shape.push_back(count);
    tensor.device = memory_.device();
  }

  const Options& options_;
  Runtime& runtime_;
  Memory& memory_;
};

/// The benchmark on CUDA tensors, through Roundel or bare NCCL.
int run_cuda_benchmark(const Options& options, Runtime& runtime);

}  // namespace roundel::bench
