#include <numeric>

#include "base/dtype.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

TEST_CASE("Every collective works in place, out of place and on strided tensors") {
  on_all_sizes([](Runtime& runtime) {
    int salt = 0;
    for (const Collective collective : kDataCollectives) {
      for (const Placement placement : kAllPlacements) {
        ++salt;
        perform(runtime, {.collective = collective,
                          .rows = 2 + (salt % 5),
                          .root = salt % runtime.size(),
                          .placement = placement,
                          .salt = salt});
      }
    }
    barrier(runtime);
  });
}

// From its second use on, a blocking call can bypass the engine if the other ranks are on time.
TEST_CASE("A repeated collective is right whether its ranks wait at once or later") {
  for (const int ranks : {1, 2, 3}) {
    run_job({.ranks = ranks}, [](Runtime& runtime) {
      for (const Collective collective : kDataCollectives) {
        for (int salt = 0; salt < 36; ++salt) {
          const Attempt attempt(runtime, {.collective = collective,
                                          .root = runtime.size() - 1,
                                          .placement = kAllPlacements.at(salt / 12),
                                          .salt = salt});
          const bool waits_later = salt % 4 == 3 && runtime.rank() == 0;
          barrier(runtime);
          attempt.check(waits_later ? runtime.submit(attempt.request())
                                    : runtime.run(attempt.request()));
        }
      }
    });
  }
}

TEST_CASE("A gathered output of the wrong shape fails only on its own rank, every time") {
  run_job({.ranks = 2}, [](Runtime& runtime) {
    const Array input(DType::int32, {1}, {runtime.rank() + 1.0});
    const Array output(DType::int32, {2 + runtime.rank()});
    const Request request{.collective = Collective::allgather,
                          .operands = {{input.tensor(), output.tensor()}}};
    for (int use = 0; use < 20; ++use) {
      if (runtime.rank() == 0) {
        EXPECT(result_of(runtime.run(request)) == Values{1, 2});
      } else {
        expect_error(ErrorCode::invalid_argument, {"must be [2]"}, [&] { runtime.run(request); });
      }
    }
  });
}

TEST_CASE("A grouped collective may mix all dtypes") {
  on_each_transport(3, [](Runtime& runtime) {
    for (const Collective collective : kDataCollectives) {
      for (const Placement placement : {Placement::in_place, Placement::strided}) {
        perform(runtime, {.collective = collective,
                          .dtypes = kAllTypes,
                          .rows = 2,
                          .root = 1,
                          .placement = placement});
      }
    }
  });
}

TEST_CASE("Every reduction works on every dtype that supports it") {
  on_each_transport(3, [](Runtime& runtime) {
    for (const ReduceOp op : kAllOps) {
      std::vector<DType> dtypes = kAllTypes;
      std::erase_if(dtypes, [&](DType dtype) {
        return op == ReduceOp::average ? dtype == DType::boolean
                                       : is_complex(dtype) && op != ReduceOp::sum;
      });
      for (const Collective collective : {Collective::allreduce, Collective::reducescatter}) {
        perform(runtime, {.collective = collective, .dtypes = dtypes, .rows = 4, .op = op});
      }
    }
  });
}

TEST_CASE("Tensors may be empty, or scalars") {
  on_each_transport(3, [](Runtime& runtime) {
    for (const Collective collective : kDataCollectives) {
      perform(runtime, {.collective = collective, .rows = 0});
      perform(runtime, {.collective = collective, .columns = 0, .placement = Placement::given});
    }
    const Array scalar(DType::int32, {}, {runtime.rank() + 1.0});
    Request request{.operands = {{scalar.tensor()}}, .op = ReduceOp::sum};
    EXPECT(result_of(runtime.run(request)) == Values{6});
    request.collective = Collective::allgather;
    EXPECT(result_of(runtime.run(request)) == Values{1, 2, 3});
  });
}

TEST_CASE("Without splits, rows are divided evenly") {
  on_each_transport(2, [](Runtime& runtime) {
    const bool is_first = runtime.rank() == 0;
    const Array pair(DType::int8, {2}, is_first ? Values{1, 2} : Values{3, 4});
    const Request swap{.collective = Collective::alltoall, .operands = {{pair.tensor()}}};
    EXPECT(result_of(runtime.run(swap)) == (is_first ? Values{1, 3} : Values{2, 4}));
    const Array rows = is_first ? Array(DType::int8, {3}, {5, 6, 7}) : Array(DType::int8, {0});
    const Request scatter{.collective = Collective::scatter, .operands = {{rows.tensor()}}};
    EXPECT(result_of(runtime.run(scatter)) == (is_first ? Values{5, 6} : Values{7}));
  });
}

TEST_CASE("Ranks need not agree on their tensors' order in memory") {
  on_each_transport(3, [](Runtime& runtime) {
    Values values(24);
    std::iota(values.begin(), values.end(), 0);
    for (const int transposed_ranks : {3, 2}) {
      const Dims strides = runtime.rank() < transposed_ranks ? Dims{12, 1, 3} : Dims{};
      const Array array(DType::int32, {2, 3, 4}, values, strides);
      Request request{.operands = {in_place(array.tensor())}};
      EXPECT(result_of(runtime.run(request)) == values);
      if (runtime.rank() != 2) fill(array.tensor(), Values(24));
      request.collective = Collective::broadcast;
      request.root = 2;
      EXPECT(result_of(runtime.run(request)) == values);
    }
  });
}

TEST_CASE("Scale factors apply before and after the reduction") {
  on_each_transport(2, [](Runtime& runtime) {
    Request request = sum_request(runtime.rank() + 2);
    request.op = ReduceOp::product;
    request.prescale = 2;
    request.postscale = 0.125;
    EXPECT(result_of(runtime.run(request)) == Values{3});
  });
}

TEST_CASE("Compression rounds float32, and nothing else") {
  on_hosts("ab", [](Runtime& runtime) {
    const double fine = 1 + 0x1p-9 + 0x1p-20;
    for (const Compression compression : {Compression::fp16, Compression::bf16}) {
      const Array floats(DType::float32, {1100}, Values(1100, fine), {2});
      const Array doubles(DType::float64, {1}, {fine});
      const Array complexes(DType::complex64, {1}, {fine, -fine});
      Request request{.compression = compression};
      for (const Array* array : {&floats, &doubles, &complexes}) {
        request.operands.push_back(in_place(array->tensor()));
      }
      runtime.run(request);
      EXPECT(floats.values() == Values(1100, compression == Compression::fp16 ? 1 + 0x1p-9 : 1));
      EXPECT(doubles.values() == Values{fine});
      EXPECT(complexes.values() == Values{fine, -fine});
    }
  });
}

TEST_CASE("A job of 17 ranks runs every collective") {
  on_each_transport(17, [](Runtime& runtime) {
    for (const Collective collective : kDataCollectives) {
      perform(runtime, {.collective = collective, .rows = 2, .columns = 1, .root = 16});
    }
    perform(runtime, {.rows = 100, .placement = Placement::in_place});
  });
}

TEST_CASE("Sends between two ranks keep their order, and involve no other rank") {
  on_each_transport(3, [](Runtime& runtime) {
    const auto message = [&](Collective collective, int peer, double value, const char* name) {
      Request request = sum_request(value, name);
      request.collective = collective;
      request.root = peer;
      return runtime.submit(request);
    };
    if (runtime.rank() != 1) {
      const int peer = 2 - runtime.rank();
      std::vector<Handle> sends{message(Collective::send, peer, -runtime.rank(), "named")};
      for (int i = 0; i < 3; ++i) {
        sends.push_back(message(Collective::send, peer, (10 * runtime.rank()) + i, ""));
      }
      for (int i = 0; i < 3; ++i) {
        EXPECT(result_of(message(Collective::receive, peer, 0, "")) == Values{(10.0 * peer) + i});
      }
      EXPECT(result_of(message(Collective::receive, peer, 0, "named")) == Values{-1.0 * peer});
      for (const Handle& send : sends) send.wait();
    }
    const Handle passed = message(Collective::send, (runtime.rank() + 1) % 3, runtime.rank(), "x");
    const int left = (runtime.rank() + 2) % 3;
    EXPECT(result_of(message(Collective::receive, left, 0, "x")) == Values{1.0 * left});
    passed.wait();
  });
}

}  // namespace
}  // namespace roundel::test
