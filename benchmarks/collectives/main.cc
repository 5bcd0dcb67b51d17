// roundel-bench: times and checks a collective over a range of sizes, like nccl-tests.
#include <unistd.h>

#include <filesystem>

#include "base/errors.h"
#include "roundel_library.h"

namespace roundel::bench {
namespace {

int run(int argc, char** argv) {
  const Options options = parse_options(argc, argv);
  if (options.baseline == "mpi") {
    // A separate program, so that this one runs where MPI is not installed.
    const std::string program = std::filesystem::read_symlink("/proc/self/exe").string() + "-mpi";
    check_system(execv(program.c_str(), argv),
                 "start the MPI baseline, which needs a build from source on a machine with MPI");
  }
  Runtime runtime;
  if (options.device == "cuda") return run_cuda_benchmark(options, runtime);
  Memory memory;
  RoundelLibrary library(options, runtime, memory);
  return run_benchmark(options, library);
}

}  // namespace
}  // namespace roundel::bench

int main(int argc, char** argv) {
  try {
    return roundel::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "roundel-bench: %s\n", error.what());
    return 1;
  }
}
