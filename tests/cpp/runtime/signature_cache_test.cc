#include "runtime/negotiation/signature_cache.h"

#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

std::string encoded_sum(const std::string& name) {
  Writer writer;
  Signature::encode(Operation(sum_request(0, name), Control::none), 0, writer);
  return writer.bytes();
}

TEST_CASE("Eviction keeps the signatures that were reused or are open, and renumbers them") {
  SignatureCache cache(3);
  cache.insert(encoded_sum("once"));
  cache.insert(encoded_sum("weight"));
  cache.evict();
  CHECK(cache.find(encoded_sum("once")).has_value());

  cache.insert(encoded_sum("open")).queue->end = 1;
  cache.lookup(1);
  cache.evict();
  CHECK_FALSE(cache.find(encoded_sum("once")).has_value());
  CHECK(cache.lookup(cache.find(encoded_sum("weight")).value()).signature.name == "weight");
  CHECK(cache.lookup(cache.find(encoded_sum("open")).value()).signature.name == "open");
  expect_error(ErrorCode::system, {"unknown tensor 2"}, [&] { cache.lookup(2); });
}

TEST_CASE("Names that are never reused do not accumulate") {
  SignatureCache cache(4);
  for (int step = 0; step < 100; ++step) {
    cache.evict();
    cache.insert(encoded_sum("loss." + std::to_string(step)));
  }
  int names = 0;
  cache.for_each_queue([&](const std::string&, NameQueue&) { ++names; });
  CHECK(names <= 4);
}

TEST_CASE("Ranks stay consistent through the evictions of a tiny cache") {
  const RankBody body = [](Runtime& runtime) {
    // Open on one rank through all the evictions.
    std::optional<Handle> early;
    if (runtime.rank() == 1) early = runtime.submit(sum_request(1, "early"));
    for (int step = 0; step < 10; ++step) {
      std::vector<Exercise> exercises{{.name = "weight", .salt = step},
                                      {.name = "loss." + std::to_string(step)},
                                      {.rows = step, .name = "growing"},
                                      {.rows = step % 3}};
      std::rotate(exercises.begin(), exercises.begin() + runtime.rank(), exercises.end());
      perform_together(runtime, exercises);
    }
    if (!early) early = runtime.submit(sum_request(1, "early"));
    EXPECT(result_of(*early) == Values{3});
  };
  for (const char* capacity : {"1", "3"}) {
    on_each_transport(3, body, {{"ROUNDEL_CACHE_CAPACITY", capacity}});
  }
}

}  // namespace
}  // namespace roundel::test
