#include "base/task.h"

#include <memory>
#include <stdexcept>

#include "support/catch.h"

namespace roundel::test {
namespace {

struct Gate {
  int level = 0;
  int result = 0;
  bool throws = false;
  /// Each live frame of `pass_gate` holds a copy.
  std::shared_ptr<int> witness = std::make_shared<int>();
};

Task<int> pass_gate(Gate& gate, int level) {
  const std::shared_ptr<int> held = gate.witness;
  co_await until([&] { return gate.level >= level; });
  if (gate.throws) throw std::runtime_error("the gate fell");
  co_return level;
}

Task<int> pass_two_gates(Gate& gate) {
  const int first = co_await pass_gate(gate, 1);
  const int second = co_await pass_gate(gate, 2);
  co_return (10 * first) + second;
}

Task<> walk_through(Gate& gate) {
  gate.result = co_await pass_two_gates(gate);
  co_await poll_until([&] { return gate.level >= 3; });
}

Task<> count_open_gates(Gate& gate, int count) {
  for (int i = 0; i < count; ++i) {
    co_await pass_gate(gate, 0);
    ++gate.result;
  }
}

TEST_CASE("A strand moves only when its innermost task's condition holds") {
  Gate gate;
  Strand strand(walk_through(gate));
  CHECK(gate.witness.use_count() == 1);
  for (gate.level = 0; gate.level < 3; ++gate.level) {
    CHECK(strand.advance());
    CHECK_FALSE(strand.advance());
    CHECK_FALSE(strand.done());
    CHECK(strand.polled() == (gate.level == 2));
  }
  CHECK(strand.advance());
  CHECK(strand.done());
  CHECK(gate.result == 12);
}

TEST_CASE("An exception passes up through the tasks to whoever advances the strand") {
  Gate gate;
  Strand strand(walk_through(gate));
  strand.advance();
  gate.throws = true;
  gate.level = 1;
  CHECK_THROWS_AS(strand.advance(), std::runtime_error);
  CHECK(gate.result == 0);
}

TEST_CASE("Destroying a strand unwinds the tasks that wait in it") {
  Gate gate;
  {
    Strand strand(walk_through(gate));
    strand.advance();
    CHECK(gate.witness.use_count() == 2);
  }
  CHECK(gate.witness.use_count() == 1);
}

TEST_CASE("Tasks that finish at once do not grow the stack") {
  Gate gate;
  Strand strand(count_open_gates(gate, 100000));
  strand.advance();
  CHECK(gate.result == 100000);
}

}  // namespace
}  // namespace roundel::test
