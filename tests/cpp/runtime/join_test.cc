#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

TEST_CASE("Ranks run out of data one by one, again and again") {
  on_all_sizes([](Runtime& runtime) {
    const int size = runtime.size();
    for (int epoch = 0; epoch < 2; ++epoch) {
      std::vector<int> joined;
      // Unnamed, so that each epoch shows that the order has been reset.
      for (int step = 0; step < size; ++step) {
        perform(runtime, {.joined = joined, .salt = step});
        joined.push_back((step + epoch) % size);
        if (joined.back() == runtime.rank()) break;
      }
      EXPECT(runtime.join() == (size - 1 + epoch) % size);
    }
  });
}

TEST_CASE("A joined rank changes no reduction or gather") {
  const RankBody body = [](Runtime& runtime) {
    if (runtime.rank() != 0) {
      for (const ReduceOp op : kAllOps) {
        perform(runtime,
                {.dtypes = {DType::float16, DType::int32}, .rows = 30, .op = op, .joined = {0}});
      }
      for (const Collective collective :
           {Collective::allgather, Collective::reduce, Collective::gather}) {
        perform(runtime, {.collective = collective, .root = 2, .joined = {0}});
      }
      barrier(runtime);
      Request scaled = sum_request(-runtime.rank());
      scaled.prescale = 3;
      for (const auto& [op, answer] : {std::pair{ReduceOp::product, 18.0}, {ReduceOp::max, -3.0}}) {
        scaled.op = op;
        EXPECT(result_of(runtime.run(scaled)) == Values{answer});
      }
    }
    EXPECT(runtime.join() != 0);
  };
  for (const char* algorithm : {"one_shot", "two_shot"}) {
    on_each_transport(3, body, {{"ROUNDEL_ALLREDUCE", algorithm}});
  }
}

TEST_CASE("What needs a joined rank is an error, and the job goes on") {
  on_each_transport(3, [](Runtime& runtime) {
    if (runtime.rank() != 1) {
      for (const Collective collective : kDataCollectives) {
        if (collective == Collective::allreduce || collective == Collective::allgather) continue;
        expect_error(ErrorCode::mismatch, {"needs rank 1, which has joined"},
                     [&] { perform(runtime, {.collective = collective, .root = 1}); });
      }
      expect_error(ErrorCode::mismatch, {"add_process_set needs rank 1"},
                   [&] { runtime.add_process_set({0}); });
    }
    runtime.join();
    perform(runtime, {.collective = Collective::broadcast, .root = 1});
  });
}

TEST_CASE("A joined rank also takes part in the operations of its process sets") {
  on_each_transport(4, [](Runtime& runtime) {
    const int set = runtime.add_process_set({1, 2, 3});
    for (const int idle : {2, 3}) {
      if (runtime.rank() != 0 && runtime.rank() != idle) {
        perform(
            runtime,
            {.op = ReduceOp::average, .process_set = set, .members = {1, 2, 3}, .joined = {idle}});
      }
      runtime.join();
      if (runtime.rank() != 0) perform(runtime, {.process_set = set, .members = {1, 2, 3}});
    }
  });
}

TEST_CASE("What a rank submitted before it joined still counts") {
  on_each_transport(2, [](Runtime& runtime) {
    const Handle first = runtime.submit(sum_request(1));
    if (runtime.rank() == 1) EXPECT(result_of(runtime.run(sum_request(5))) == Values{5});
    EXPECT(runtime.join() == 1);
    EXPECT(result_of(first) == Values{2});
  });
}

TEST_CASE("A joined rank contributes to the operations that it left open, and to no later one") {
  on_each_transport(3, [](Runtime& runtime) {
    if (runtime.rank() == 1) {
      const Handle open = runtime.submit(sum_request(10, "weight"));
      barrier(runtime);
      runtime.join();
      EXPECT(result_of(open) == Values{12});
      return;
    }
    barrier(runtime);
    barrier(runtime);  // It ends only once rank 1 has joined.
    EXPECT(result_of(runtime.run(sum_request(1, "weight"))) == Values{12});
    EXPECT(result_of(runtime.run(sum_request(1, "weight"))) == Values{2});
    runtime.join();
  });
}

}  // namespace
}  // namespace roundel::test
