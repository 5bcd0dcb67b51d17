// Random programs on random layouts, most with an injected fault. The deadlock timeout is a few
// milliseconds, far less than the messages' delays, so valid programs survive only if the
// watchdog's logic is right.
#include <thread>

#include "support/catch.h"
#include "support/layouts.h"
#include "support/network.h"
#include "support/random_program.h"

namespace roundel::test {
namespace {

enum class Fault : std::uint8_t { none, slow_rank, deadlock, exit, abort, cut };
constexpr int kFaults = 6;
constexpr int kMostSimulatedRanks = 6;

class Simulation {
 public:
  explicit Simulation(int seed)
      : seed_(seed), random_(seed), fault_(static_cast<Fault>(seed % kFaults)), network_(seed) {}

  void run() {
    JobOptions options = lay_out();
    options.settings = {{"ROUNDEL_CACHE_CAPACITY", draw(2) == 0 ? "2" : "1000"},
                        {"ROUNDEL_ALLREDUCE", draw(3) == 0 ? "two_shot" : "auto"},
                        {"ROUNDEL_BATCH_DELAY_US", draw(2) == 0 ? "0" : "500"},
                        {"ROUNDEL_DEADLOCK_TIMEOUT", "0.004"},
                        {"ROUNDEL_LOG_LEVEL", "error"}};
    options.caller = [this](int rank) { return Caller{.threads = threads_[rank]}; };
    victim_ = draw(options.ranks);
    moment_ = std::chrono::microseconds(draw(10000));
    run_job(options, [this](Runtime& runtime) { run_rank(runtime); });
  }

 private:
  int draw(int choices) { return static_cast<int>(random_() % choices); }

  JobOptions lay_out() {
    std::string layout(2 + draw(kMostSimulatedRanks - 1), 'a');
    // Only a rank that uses the network notices a cut link. With medium 1, every rank uses it.
    const int medium = fault_ == Fault::cut ? 1 : draw(3);
    for (char& host : layout) host = static_cast<char>(host + (medium == 2 ? draw(3) : 0));
    JobOptions options = spread_over(layout);
    if (medium > 0) options.fabric = [this](int rank) { return network_.fabric(rank); };
    return options;
  }

  void run_rank(Runtime& runtime) {
    RandomProgram program(runtime, seed_, threads_[runtime.rank()]);
    const bool is_victim = runtime.rank() == victim_;
    switch (fault_) {
      case Fault::none:
      case Fault::slow_rank:
        for (int phase = 0; phase < 3; ++phase) {
          if (is_victim && fault_ == Fault::slow_rank) std::this_thread::sleep_for(2 * moment_);
          program.run_phase();
        }
        return;
      case Fault::deadlock:
        // A rank that is still in the first phase gets the error of those that are ahead.
        return expect_error(ErrorCode::stalled, {"deadlock", "'this'", "'that'"}, [&] {
          program.run_phase();
          program.run_into_deadlock();
        });
      case Fault::exit:
        program.run_phase();
        if (!is_victim) program.run_without(victim_);
        return;
      case Fault::abort:
      case Fault::cut: return run_until_fault(runtime, program);
    }
  }

  void run_until_fault(Runtime& runtime, RandomProgram& program) {
    const bool is_victim = runtime.rank() == victim_;
    const std::jthread injector([&] {
      if (!is_victim) return;
      std::this_thread::sleep_for(moment_);
      fault_ == Fault::cut ? network_.cut(victim_) : runtime.abort("it is fed up");
    });
    const ErrorCode own = fault_ == Fault::cut ? ErrorCode::system : ErrorCode::not_running;
    expect_error(is_victim ? own : ErrorCode::peer_lost,
                 {is_victim ? "" : "rank " + std::to_string(victim_) + " (",
                  fault_ == Fault::cut ? "the cable is cut" : "it is fed up"},
                 [&] {
                   while (true) {
                     program.run_phase();
                     barrier(runtime);
                   }
                 });
  }

  int seed_;
  std::mt19937 random_;
  Fault fault_;
  Network network_;
  std::array<std::atomic<int>, kMostSimulatedRanks> threads_{};
  int victim_ = 0;
  std::chrono::microseconds moment_{};
};

void simulate(int first_seed, int count) {
  for (int seed = first_seed; seed < first_seed + count; ++seed) {
    CAPTURE(seed);
    Simulation(seed).run();
  }
}

TEST_CASE("Random programs end with the right answers or the right error") { simulate(0, 48); }

TEST_CASE("Ten thousand random programs end with the right answers or the right error", "[.soak]") {
  for (const int first : {0, 5000}) {
    DYNAMIC_SECTION(first) { simulate(first, 5000); }
  }
}

}  // namespace
}  // namespace roundel::test
