#include <atomic>

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

Request probed_message(Collective collective, int peer, std::string name, double value = 0) {
  Request request = sum_request(value, std::move(name));
  request.collective = collective;
  request.root = peer;
  return request;
}

TEST_CASE("A probe finds each send until its receive is submitted") {
  on_each_transport(4, [](Runtime& runtime) {
    constexpr int kReceiver = 2;
    if (runtime.rank() != kReceiver) {
      barrier(runtime);
      const Handle other = runtime.submit(probed_message(Collective::send, kReceiver, "other", -1));
      for (int step = 0; step < 3; ++step) {
        runtime.run(
            probed_message(Collective::send, kReceiver, "mail", (10 * runtime.rank()) + step));
      }
      other.wait();
      barrier(runtime);
      return;
    }
    for (const int peer : {0, 1, 3}) EXPECT(!runtime.has_message(peer, "mail"));
    barrier(runtime);
    for (const int peer : {3, 0, 1}) {
      for (int step = 0; step < 3; ++step) {
        sleep_until([&] { return runtime.has_message(peer, "mail"); });
        EXPECT(runtime.has_message(peer, "mail") && !runtime.has_message(peer, "none"));
        EXPECT(result_of(runtime.run(probed_message(Collective::receive, peer, "mail"))) ==
               Values{(10.0 * peer) + step});
      }
      EXPECT(runtime.has_message(peer, "other"));
      const Handle other = runtime.submit(probed_message(Collective::receive, peer, "other"));
      EXPECT(!runtime.has_message(peer, "other") && !runtime.has_message(peer, "mail"));
      EXPECT(result_of(other) == Values{-1});
    }
    barrier(runtime);
  });
}

TEST_CASE("A probe is false for a peer that has left, and throws once the job has failed") {
  on_each_transport(3, [](Runtime& runtime) {
    if (runtime.rank() == 1) return;
    expect_error(ErrorCode::peer_lost, {"rank 1"},
                 [&] { runtime.run(probed_message(Collective::receive, 1, "never")); });
    EXPECT(!runtime.has_message(1, "mail"));
    if (runtime.rank() == 2) {
      runtime.run(probed_message(Collective::receive, 0, "go"));
      runtime.abort("it gave up");
      return;
    }
    for (const int peer : {-1, 0, 3}) {
      expect_error(ErrorCode::invalid_argument, {"rank"}, [&] { runtime.has_message(peer, ""); });
    }
    const Handle go = runtime.submit(probed_message(Collective::send, 2, "go"));
    expect_error(ErrorCode::peer_lost, {"rank 2", "it gave up"},
                 [&] { sleep_until([&] { return runtime.has_message(2, "mail"); }); });
  });
}

}  // namespace
}  // namespace roundel::test
