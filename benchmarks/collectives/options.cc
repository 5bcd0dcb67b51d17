#include "options.h"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <map>

#include "base/dtype.h"

namespace roundel::bench {
namespace {

/// Takes the names of an enumeration's values up to `last`, and the aliases in `choices`.
template <class Enum>
void add_choice(CLI::App& app, const char* flags, Enum& target, Enum last, const char* help,
                std::map<std::string, Enum> choices) {
  for (int code = 0; code <= static_cast<int>(last); ++code) {
    const std::string name(name_of(static_cast<Enum>(code)));
    if (!name.empty()) choices[name] = static_cast<Enum>(code);
  }
  const auto store = [&target, choices](const std::string& name) { target = choices.at(name); };
  app.add_option_function<std::string>(flags, store, help)
      ->transform(CLI::IsMember(choices, CLI::ignore_case))
      ->default_str(std::string(name_of(target)));
}

}  // namespace

Options parse_options(int argc, char** argv) {
  Options options;
  CLI::App app(
      "Times and checks a collective over a range of sizes. Start it with `roundel run` or mpirun.",
      "roundel-bench");
  app.option_defaults()->always_capture_default();
  const auto size = CLI::AsSizeValue(false);
  const auto bytes = CLI::Range(std::int64_t{1}, std::int64_t{1} << 40);
  add_choice(app, "--collective", options.collective, Collective::send, "What to time",
             {{"sendrecv", Collective::send}});
  app.add_option("-b,--minbytes", options.smallest, "The first size, such as 4K")
      ->transform(size)
      ->check(bytes);
  app.add_option("-e,--maxbytes", options.largest, "The last size")->transform(size)->check(bytes);
  app.add_option("-f,--stepfactor", options.factor, "The factor between sizes")
      ->check(CLI::Range(2, 1 << 20));
  app.add_option("-n,--iters", options.iterations, "Timed iterations; 0 chooses by size")
      ->check(CLI::Range(0, 1 << 30));
  app.add_option("-w,--warmup_iters", options.warmup, "Iterations before timing")
      ->check(CLI::Range(0, 1 << 30));
  add_choice(app, "-d,--datatype", options.dtype, DType::uint64, "The element type",
             {{"float", DType::float32}, {"double", DType::float64}, {"half", DType::float16}});
  add_choice(app, "-o,--op", options.op, ReduceOp::product, "The reduction",
             {{"avg", ReduceOp::average}, {"prod", ReduceOp::product}});
  app.add_option("-r,--root", options.root, "The root rank")->check(CLI::Range(0, 1 << 20));
  app.add_option("-c,--check", options.check, "Whether to check the results");
  app.add_flag("--json", options.json, "Print one line of JSON instead of a table");
  app.add_option("--device", options.device, "Where the tensors live")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--baseline", options.baseline, "Time this library's own collective instead")
      ->check(CLI::IsMember({"mpi", "nccl"}));
  try {
    app.parse(argc, argv);
    if (options.smallest > options.largest) throw CLI::ValidationError("-b is larger than -e");
    if (!options.baseline.empty() && (options.baseline == "nccl") != (options.device == "cuda")) {
      throw CLI::ValidationError("--baseline mpi goes with --device cpu, and nccl with cuda");
    }
  } catch (const CLI::Error& error) {
    std::exit(app.exit(error));
  }
  return options;
}

}  // namespace roundel::bench
