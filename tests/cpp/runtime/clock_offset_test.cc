#include "runtime/diagnostics/clock_offset.h"

#include <random>

#include "support/catch.h"

namespace roundel {

TEST_CASE("A clock's offset is found despite uneven delays, drift and a jump") {
  using namespace std::chrono_literals;
  std::mt19937 random(1);
  // One message in four is held up for milliseconds.
  const auto delay = [&] { return 30us + ((random() % 4 == 0 ? 100us : 1us) * (random() % 50)); };
  ClockOffset same_clock;
  ClockOffset other_clock;
  Clock::duration truth = -5000s;
  Clock::time_point now(9000s);
  for (int sample = 0; sample < 4000; ++sample) {
    now += 25ms;
    truth += sample == 2000 ? 1h : Clock::duration(1250ns);  // 50 parts in a million.
    const Clock::time_point read = now + delay();
    const Clock::time_point answered = read + delay();
    same_clock.add(now, read, answered);
    other_clock.add(now, read + truth, answered);
    REQUIRE(same_clock.get() == 0ns);
    if (sample % 2000 >= 8) REQUIRE(std::chrono::abs(other_clock.get() - truth) < 50us);
  }
}

}  // namespace roundel
