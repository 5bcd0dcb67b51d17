#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <limits>

#include "base/process.h"
#include "support/catch.h"
#include "support/exercise.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

Request labelled_sum(double value, std::string label) {
  Request request = sum_request(value);
  request.label = std::move(label);
  return request;
}

TEST_CASE("Labels play no part in matching, and appear in mismatches and NaN reports") {
  on_each_transport(3, [](Runtime& runtime) {
    const std::string label = runtime.rank() == 0 ? "" : fmt::format("layer {}", runtime.rank());
    EXPECT(result_of(runtime.run(labelled_sum(1, label))) == Values{3});

    Request odd = labelled_sum(1, label);
    if (runtime.rank() == 2) odd.op = ReduceOp::max;
    expect_error(ErrorCode::mismatch,
                 {"rank 1 has labelled it (layer 1)", "rank 2 has labelled it (layer 2)"},
                 [&] { runtime.run(odd); });

    Request bad = labelled_sum(std::numeric_limits<double>::quiet_NaN(), "the\nbias");
    bad.on_non_finite = OnNonFinite::raise;
    expect_error(ErrorCode::non_finite, {"an unnamed allreduce of", "(the\\x0abias) is not finite"},
                 [&] { runtime.run(bad); });
  });
}

TEST_CASE("A deadlock gives the other ranks' labels") {
  const RankBody body = [](Runtime& runtime) {
    Request request = labelled_sum(1, runtime.rank() == 0 ? "first layer" : "last layer");
    if (runtime.rank() == 1) request.name = "odd";
    expect_error(ErrorCode::stalled, {"] (first layer)", "allreduce 'odd' (last layer)"},
                 [&] { runtime.run(request); });
  };
  on_each_transport(2, body,
                    {{"ROUNDEL_DEADLOCK_TIMEOUT", "0.02"}, {"ROUNDEL_CALLER_THREADS", "1"}});
}

TEST_CASE("Dumps and timelines hold labels") {
  on_each_transport(1, [](Runtime& runtime) {
    const std::filesystem::path folder = std::filesystem::temp_directory_path() / random_token();
    std::filesystem::create_directory(folder);
    runtime.start_timeline(folder / "timeline.json");
    runtime.run(labelled_sum(1, "the \"bias\""));
    runtime.stop_timeline();
    for (const std::string& path :
         {runtime.dump_recorder(folder), (folder / "timeline.json").string()}) {
      std::string text;
      std::getline(std::ifstream(path), text, '\0');
      EXPECT(text.find(R"("label":"the \"bias\"")") != std::string::npos);
    }
    std::filesystem::remove_all(folder);
  });
}

}  // namespace
}  // namespace roundel::test
