// Catches an error that the library throws. With two C++ runtimes in the process, the count of
// exceptions in flight would be wrong.
#include <roundel/roundel.h>

#include <exception>
#include <iostream>

namespace {

struct CountOnUnwinding {
  int& count;
  ~CountOnUnwinding() { count = std::uncaught_exceptions(); }
};

}  // namespace

int main() {
  roundel::Runtime runtime(roundel::Config{});
  int in_flight = 0;
  try {
    const CountOnUnwinding counter{in_flight};
    float value = 1;
    runtime.run({.operands = {roundel::in_place({.data = &value})},
                 .name = "value",
                 .op = runtime.rank() == 0 ? roundel::ReduceOp::sum : roundel::ReduceOp::max});
  } catch (const roundel::Error& error) {
    if (error.code() != roundel::ErrorCode::mismatch) throw;
    std::cout << "caught a mismatch, with " << in_flight << " in flight and then "
              << std::uncaught_exceptions() << '\n';
  }
}
