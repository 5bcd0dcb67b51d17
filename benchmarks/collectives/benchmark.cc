// The benchmark's timing loop and its report.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/dtype.h"
#include "base/errors.h"
#include "library.h"
#include "workload.h"

namespace roundel::bench {
namespace {

using Json = nlohmann::ordered_json;

/// The mean time of a call, averaged over the ranks, and how many elements one more call got wrong.
Json measure(const Options& options, Library& library, const Workload& workload, const Call& call) {
  Memory& memory = library.memory();
  const std::vector<std::byte> input = workload.input();
  const auto repeat = [&](std::int64_t times) {
    for (std::int64_t i = 0; i < times; ++i) library.run(call);
    memory.synchronize();
  };
  const std::int64_t by_size =
      std::clamp<std::int64_t>((256 << 20) / (workload.bytes() + 1), 10, 5000);
  const std::int64_t iterations = options.iterations > 0 ? options.iterations : by_size;
  memory.copy(call.input, input.data(), input.size());
  repeat(options.warmup);
  library.sum(0);
  const Clock::time_point start = Clock::now();
  repeat(iterations);
  const double seconds = library.sum(Seconds(Clock::now() - start).count()) / library.size() /
                         static_cast<double>(iterations);

  const double algbw = static_cast<double>(workload.bytes()) / seconds / 1e9;
  Json result{{"time_us", seconds * 1e6},
              {"algbw_gbs", algbw},
              {"busbw_gbs", algbw * workload.bus_factor()},
              {"wrong", nullptr}};
  if (!options.check) return result;
  std::vector<std::byte> output(call.output_count * size_of(options.dtype), std::byte{0x77});
  memory.copy(call.output, output.data(), output.size());
  memory.copy(call.input, input.data(), input.size());
  repeat(1);
  memory.copy(output.data(), library.result(call), output.size());
  result["wrong"] =
      static_cast<std::int64_t>(library.sum(static_cast<double>(workload.count_wrong(output))));
  return result;
}

void print_header(const Json& report) {
  fmt::print("# {} {} on {} ranks, {}\n#{:57}{:^36}{:^36}\n", report["library"].get<std::string>(),
             report["collective"].get<std::string>(), report["ranks"].get<int>(),
             report["device"].get<std::string>(), "", "out-of-place", "in-place");
  const auto line = [](const char* left, const char* timing) {
    fmt::print("{}{}{}\n", left, timing, timing);
  };
  line("#       size         count      type     redop    root",
       "        time   algbw   busbw  #wrong");
  line("#        (B)    (elements)                            ",
       "        (us)  (GB/s)  (GB/s)        ");
}

void print_row(const Options& options, const Json& row) {
  const Collective collective = options.collective;
  const bool reduces = collective == Collective::allreduce ||
                       collective == Collective::reducescatter || collective == Collective::reduce;
  const bool has_root = collective == Collective::broadcast ||
                        (collective >= Collective::reduce && collective < Collective::send);
  std::string line =
      fmt::format("{:12}{:14}{:>10}{:>10}{:8}", row["size"].get<std::int64_t>(),
                  row["count"].get<std::int64_t>(), name_of(options.dtype),
                  reduces ? name_of(options.op) : "none", has_root ? options.root : -1);
  for (const Json& result : {row["out_of_place"], row["in_place"]}) {
    if (result.is_null()) {
      line += fmt::format("{0:>12}{0:>8}{0:>8}{0:>8}", "N/A");
      continue;
    }
    line += fmt::format("{:12.2f}{:8.2f}{:8.2f}{:>8}", result["time_us"].get<double>(),
                        result["algbw_gbs"].get<double>(), result["busbw_gbs"].get<double>(),
                        options.check ? result["wrong"].dump() : "N/A");
  }
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

}  // namespace

int run_benchmark(const Options& options, Library& library) {
  if (options.root >= library.size())
    reject("the root is {}, but there are {} ranks", options.root, library.size());
  Json report{{"format", 1},
              {"library", options.baseline.empty() ? "roundel" : options.baseline},
              {"collective", name_of(options.collective)},
              {"ranks", library.size()},
              {"device", options.device},
              {"type", name_of(options.dtype)},
              {"redop", name_of(options.op)},
              {"rows", Json::array()}};
  const bool prints_table = library.rank() == 0 && !options.json;
  if (prints_table) print_header(report);

  const std::shared_ptr<std::byte> first = library.memory().allocate(options.largest);
  const std::shared_ptr<std::byte> second = library.memory().allocate(options.largest);
  std::int64_t wrong = 0;
  for (std::int64_t bytes = options.smallest; bytes <= options.largest; bytes *= options.factor) {
    const Workload workload(options, bytes, library.rank(), library.size());
    Json row{{"size", workload.bytes()}, {"count", workload.count()}};
    for (const bool in_place : {false, true}) {
      Json& result = row[in_place ? "in_place" : "out_of_place"];
      if (in_place && !workload.has_in_place_form()) continue;
      result =
          measure(options, library, workload, workload.call(first.get(), second.get(), in_place));
      if (options.check) wrong += result["wrong"].get<std::int64_t>();
    }
    if (prints_table) print_row(options, row);
    report["rows"].push_back(row);
    if (options.collective == Collective::barrier) break;
  }
  if (library.rank() == 0 && options.json) fmt::print("{}\n", report.dump());
  if (prints_table && options.check)
    fmt::print("# Wrong values: {} {}\n", wrong, wrong == 0 ? "OK" : "FAILED");
  return wrong == 0 ? 0 : 1;
}

}  // namespace roundel::bench
