#include <cstring>
#include <random>
#include <thread>

#include "collectives/algorithm_table.h"
#include "support/arrays.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

/// Random inputs whose sum depends on the order of summation, and their sum in rank order.
struct OrderSensitiveSum {
  OrderSensitiveSum(DType dtype, int ranks, std::int64_t count) : answer(dtype, {count}) {
    std::mt19937 random(count);
    std::lognormal_distribution<double> size(0, 2);
    Values totals(count);
    for (int rank = 0; rank < ranks; ++rank) {
      Values values(count);
      for (double& value : values) value = size(random) * (random() % 2 == 0 ? 1 : -1);
      inputs.push_back(Array(dtype, {count}, values));
      values = inputs.back().values();
      for (std::int64_t i = 0; i < count; ++i) {
        totals[i] = static_cast<float>(totals[i] + values[i]);
      }
    }
    fill(answer.tensor(), totals);
  }

  std::vector<Array> inputs;
  Array answer;
};

TEST_CASE("A sum has the same bits on all ranks, whatever the algorithm, fusion and timing") {
  constexpr int kRanks = 4;
  std::vector<OrderSensitiveSum> problems;
  for (const std::int64_t count : {1, 33, 250, 2100}) {
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      problems.emplace_back(dtype, kRanks, count);
    }
  }
  const RankBody body = [&](Runtime& runtime) {
    const auto request_for = [&](std::size_t index) {
      return Request{.operands = {{problems[index].inputs[runtime.rank()].tensor()}},
                     .name = std::to_string(index),
                     .op = ReduceOp::sum};
    };
    const auto check = [&](const Handle& handle, std::size_t operand, std::size_t index) {
      handle.wait();
      const auto& answer = *problems[index].answer.memory();
      EXPECT(std::memcmp(handle.output(operand)->data, answer.data(), answer.size()) == 0);
    };
    Request group{.op = ReduceOp::sum};
    for (std::size_t index = 0; index < problems.size(); ++index) {
      check(runtime.run(request_for(index)), 0, index);
      group.operands.push_back(request_for(index).operands[0]);
    }
    const Handle grouped = runtime.run(group);

    std::mt19937 random(runtime.rank());
    std::vector<std::size_t> order;
    for (std::size_t index = 0; index < problems.size(); ++index) {
      check(grouped, index, index);
      order.push_back(index);
    }
    std::shuffle(order.begin(), order.end(), random);
    std::vector<Handle> handles;
    for (const std::size_t index : order) {
      handles.push_back(runtime.submit(request_for(index)));
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
    }
    for (std::size_t i = 0; i < order.size(); ++i) check(handles[i], 0, order[i]);
  };
  const auto on_one_host = [&](const SettingValues& settings) {
    run_job({.ranks = kRanks, .settings = settings}, body);
    on_hosts(std::string(kRanks, 'a'), body, settings);
  };
  on_one_host({{"ROUNDEL_BATCH_DELAY_US", "0"}});
  on_one_host({{"ROUNDEL_FUSION_BYTES", "0"}});
  for (const std::string& algorithm : algorithm_names(Tunable::allreduce)) {
    CAPTURE(algorithm);
    on_one_host({{"ROUNDEL_ALLREDUCE", algorithm}, {"ROUNDEL_FUSION_BYTES", "2K"}});
    on_one_host({{"ROUNDEL_ALLREDUCE", algorithm}, kLongBatchDelay});
  }
}

}  // namespace
}  // namespace roundel::test
