#include <atomic>
#include <thread>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

TEST_CASE("An input is not read before it is ready, and only named operations overtake it") {
  on_each_transport(2, [](Runtime& runtime) {
    std::atomic<bool> is_ready = false;
    Request late = sum_request(0);
    late.hooks.input_ready = [&] { return is_ready.load(); };
    const Handle first = runtime.submit(late);
    const Handle second = runtime.submit(sum_request(1));
    EXPECT(result_of(runtime.run(sum_request(2, "named"))) == Values{4});
    EXPECT(!first.poll() && !second.poll());
    fill(late.operands[0].input, {7});
    is_ready = true;
    EXPECT(result_of(first) == Values{14});
    EXPECT(result_of(second) == Values{2});
  });
}

TEST_CASE("A framework allocates the outputs, once their shapes are known") {
  on_each_transport(3, [](Runtime& runtime) {
    const Attempt attempt(
        runtime, {.collective = Collective::allgather, .dtypes = {DType::int8, DType::float64}});
    std::vector<Array> outputs;
    Request request = attempt.request();
    request.hooks.allocate_output = [&](std::size_t index, DType dtype, const Dims& shape) {
      EXPECT(index == outputs.size());
      return outputs.emplace_back(dtype, shape).tensor().data;
    };
    const Handle handle = runtime.submit(request);
    attempt.check(handle);
    EXPECT(handle.output(1)->data == outputs[1].tensor().data);
    EXPECT(handle.output_memory(1) == nullptr);
  });
}

TEST_CASE("An output that the runtime allocated can outlive its handle") {
  run_job({.ranks = 1}, [](Runtime& runtime) {
    const std::shared_ptr<void> memory = runtime.run(sum_request(3)).output_memory();
    barrier(runtime);
    EXPECT(*static_cast<double*>(memory.get()) == 3);
  });
}

TEST_CASE("The completed hook is called once, with the error if there is one") {
  on_each_transport(2, [](Runtime& runtime) {
    std::vector<int> codes;
    Request request = sum_request(1);
    request.hooks.completed = [&](const Error* error) {
      codes.push_back(error != nullptr ? static_cast<int>(error->code()) : 0);
    };
    runtime.run(request);
    request.postscale = runtime.rank();
    expect_error(ErrorCode::mismatch, {}, [&] { runtime.run(request); });
    runtime.shutdown();
    runtime.submit(request);
    EXPECT(codes == std::vector{0, static_cast<int>(ErrorCode::mismatch),
                                static_cast<int>(ErrorCode::not_running)});
  });
}

TEST_CASE("A completion hook can submit the next operation under the same name") {
  on_each_transport(2, [](Runtime& runtime) {
    std::atomic<int> completions = 0;
    const Array value(DType::int32, {1}, {1});
    Request request{.operands = {in_place(value.tensor())}, .name = "again", .op = ReduceOp::sum};
    request.hooks.completed = [&](const Error* error) {
      if (error == nullptr && completions < 7) runtime.submit(request);
      ++completions;
    };
    runtime.submit(request);
    sleep_until([&] { return completions == 8; });
    EXPECT(value.values() == Values{256});
  });
}

TEST_CASE("A hook cannot wait, and trying leaves nothing in flight") {
  on_each_transport(2, [](Runtime& runtime) {
    Request request = sum_request(1);
    request.hooks.completed = [&](const Error*) {
      if (runtime.rank() == 1) return;
      const auto refuses = [](const std::function<void()>& call) {
        expect_error(ErrorCode::invalid_argument, {"a hook cannot"}, call);
      };
      refuses([&] { runtime.run(sum_request(100)); });
      refuses([&] { runtime.join(); });
      refuses([&] { runtime.add_process_set({0}); });
      refuses([&] { runtime.shutdown(); });
    };
    const Handle handle = runtime.submit(request);
    runtime.join();
    handle.wait();
    EXPECT(result_of(runtime.run(sum_request(1))) == Values{2});
  });
}

TEST_CASE("An output or completed hook that fails, fails only its own rank's operation") {
  on_each_transport(2, [](Runtime& runtime) {
    const auto fails = [&](const Hooks& hooks, ErrorCode code, const char* phrase) {
      Request request = sum_request(1);
      if (runtime.rank() == 0) {
        EXPECT(result_of(runtime.run(request)) == Values{2});
        return;
      }
      request.hooks = hooks;
      expect_error(code, {phrase}, [&] { runtime.run(request); });
    };
    fails({.allocate_output = [](std::size_t, DType, const Dims&) -> void* { return nullptr; }},
          ErrorCode::out_of_memory, "gave no memory");
    fails({.allocate_output = [](std::size_t, DType, const Dims&) -> void* {
            throw std::runtime_error("no pool");
          }},
          ErrorCode::system, "no pool");
    fails({.completed = [](const Error*) { throw std::runtime_error("oops"); }}, ErrorCode::system,
          "the completed hook threw: oops");
    perform(runtime, {});
  });
}

TEST_CASE("An input hook that throws ends the job, whatever the error's code") {
  for (const ErrorCode code : {ErrorCode::system, ErrorCode::peer_lost}) {
    std::atomic<int> told = 0;
    run_job({.ranks = 3}, [&](Runtime& runtime) {
      Request request = sum_request(1, "batch");
      if (runtime.rank() == 1) {
        request.hooks.input_ready = [&]() -> bool { throw Error(code, "the loader broke"); };
      }
      expect_error(runtime.rank() == 1 ? ErrorCode::system : ErrorCode::peer_lost,
                   {"'batch'", "the loader broke"}, [&] { runtime.run(request); });
      ++told;
      sleep_until([&] { return told == 3; });
    });
  }
}

TEST_CASE("What a request holds is destroyed on a thread of the program") {
  on_each_transport(2, [](Runtime& runtime) {
    const std::thread::id program = std::this_thread::get_id();
    std::atomic<int> completions = 0;
    std::atomic<int> destroyed_here = 0;
    const auto tracker = [&] {
      return std::shared_ptr<void>(
          nullptr, [&](void*) { destroyed_here += std::this_thread::get_id() == program ? 1 : 0; });
    };
    const Array value(DType::int32, {1});
    for (int step = 1; step <= 4; ++step) {
      Request request{.operands = {in_place(value.tensor())}, .keep_alive = tracker()};
      request.hooks.completed = [&, held = tracker()](const Error*) { ++completions; };
      runtime.submit(std::move(request));
      sleep_until([&] { return completions == step; });
    }
    runtime.shutdown();
    EXPECT(destroyed_here == 8);
  });
}

}  // namespace
}  // namespace roundel::test
