#include <cmath>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

using Edit = std::function<void(Request&)>;

Tensor& first_input(Request& request) { return request.operands[0].input; }

TEST_CASE("A disagreement is an error on all ranks that names both sides, and the job goes on") {
  on_each_transport(3, [](Runtime& runtime) {
    const auto disagree = [&](Collective collective, const char* usual, const char* odd,
                              const Edit& edit) {
      const Array array(DType::float32, {6, 2});
      Request request{.collective = collective, .operands = {{array.tensor()}}, .name = "fc"};
      if (runtime.rank() == 2) edit(request);
      const Handle neighbour = runtime.submit(sum_request(1));
      expect_error(ErrorCode::mismatch, {"'fc'", usual, odd}, [&] { runtime.run(request); });
      EXPECT(result_of(neighbour) == Values{3});
    };
    const Collective sum = Collective::allreduce;
    perform(runtime, {.rows = 6, .columns = 2, .op = ReduceOp::average, .name = "fc"});
    disagree(sum, "[6, 2] on rank", "[2, 6] on rank 2",
             [](Request& r) { first_input(r).shape = {2, 6}; });
    disagree(sum, "float32", "int32 on rank 2",
             [](Request& r) { first_input(r).dtype = DType::int32; });
    disagree(sum, "average", "max on rank 2", [](Request& r) { r.op = ReduceOp::max; });
    disagree(sum, "prescale", "0.5 on rank 2", [](Request& r) { r.prescale = 0.5; });
    disagree(sum, "postscale", "3 on rank 2", [](Request& r) { r.postscale = 3; });
    disagree(sum, "none", "bf16 on rank 2", [](Request& r) { r.compression = Compression::bf16; });
    disagree(sum, "allreduce on rank", "allgather on rank 2",
             [](Request& r) { r.collective = Collective::allgather; });
    disagree(sum, "number of tensors", "2 on rank 2",
             [](Request& r) { r.operands.push_back(r.operands[0]); });
    disagree(Collective::broadcast, "root", "1 on rank 2", [](Request& r) { r.root = 1; });
    disagree(Collective::allgather, "[any, 2]", "[any, 1] on rank 2",
             [](Request& r) { first_input(r).shape = {6, 1}; });
    perform(runtime, {.name = "fc"});
  });
}

TEST_CASE("Small blocking calls that disagree leave their tensors alone") {
  on_each_transport(2, [](Runtime& runtime) {
    const Values ones(runtime.rank() + 1, 1);
    const Array array(DType::float32, {std::ssize(ones)}, ones);
    Request request{.operands = {in_place(array.tensor())}, .op = ReduceOp::sum};
    expect_error(ErrorCode::mismatch, {"unnamed allreduce", "[1] on rank 0", "[2] on rank 1"},
                 [&] { runtime.run(request); });
    request.collective = runtime.rank() == 0 ? Collective::send : Collective::receive;
    request.root = 1 - runtime.rank();
    expect_error(ErrorCode::mismatch, {"[1] on rank 0", "[2] on rank 1"},
                 [&] { runtime.run(request); });
    EXPECT(array.values() == ones);
  });
}

TEST_CASE("An invalid request is rejected before it takes a position in the order") {
  run_job({.ranks = 2}, [](Runtime& runtime) {
    const Array array(DType::float32, {3, 2});
    const auto refuses = [&](Collective collective, const char* phrase, const Edit& edit) {
      Request request{.collective = collective, .operands = {{array.tensor()}}};
      edit(request);
      if (runtime.rank() == 1) return;
      expect_error(ErrorCode::invalid_argument, {phrase}, [&] { runtime.submit(request); });
    };
    const Collective sum = Collective::allreduce;
    refuses(sum, "one or more", [](Request& r) { r.operands.clear(); });
    refuses(sum, "negative", [](Request& r) { first_input(r).shape = {-1}; });
    refuses(sum, "overflows", [](Request& r) { first_input(r).shape = {1L << 31, 1L << 31}; });
    refuses(Collective::allgather, "overflows",
            [](Request& r) { first_input(r).shape = {0, 1L << 32, 1L << 32}; });
    refuses(sum, "strides", [](Request& r) { first_input(r).strides = {1}; });
    refuses(sum, "null", [](Request& r) { first_input(r).data = nullptr; });
    refuses(sum, "not a dtype", [](Request& r) { first_input(r).dtype = DType{99}; });
    refuses(sum, "not a reduce op", [](Request& r) { r.op = ReduceOp{6}; });
    refuses(sum, "finite", [](Request& r) { r.prescale = NAN; });
    refuses(sum, "bool", [](Request& r) { first_input(r).dtype = DType::boolean; });
    refuses(sum, "limit", [](Request& r) { r.name.assign(5000, 'n'); });
    refuses(sum, "must be [3, 2]",
            [&](Request& r) { r.operands[0].output = {array.tensor().data, DType::float32, {6}}; });
    refuses(sum, "share memory", [&](Request& r) {
      r.operands[0].output = {array.tensor().data, DType::float32, {3, 2}, {0, 1}};
    });
    refuses(Collective::broadcast, "root, rank 2", [](Request& r) { r.root = 2; });
    refuses(Collective::send, "its own peer", [](Request&) {});
    refuses(Collective::alltoall, "do not divide", [](Request&) {});
    refuses(Collective::alltoall, "1 splits", [](Request& r) { r.splits = {3}; });
    refuses(Collective::alltoall, "negative", [](Request& r) { r.splits = {4, -1}; });
    refuses(Collective::alltoall, "add up to 4", [](Request& r) { r.splits = {2, 2}; });
    refuses(Collective::scatter, "overflows", [](Request& r) { r.splits = {INT64_MAX, 1}; });
    perform(runtime, {});
  });
}

TEST_CASE("An output with the wrong shape fails only on its own rank") {
  on_each_transport(2, [](Runtime& runtime) {
    const Array input(DType::int8, {1}, {runtime.rank() + 1.0});
    const Array output(DType::int8, {runtime.rank() + 1});
    const Handle handle = runtime.submit(
        {.collective = Collective::allgather, .operands = {{input.tensor(), output.tensor()}}});
    if (runtime.rank() == 0) {
      expect_error(ErrorCode::invalid_argument, {"must be [2]"}, [&] { handle.wait(); });
    } else {
      EXPECT(result_of(handle) == Values{1, 2});
    }
    perform(runtime, {});
  });
}

}  // namespace
}  // namespace roundel::test
