// Takes the place of cuda.cc in a build without CUDA.
#include "base/errors.h"
#include "roundel_library.h"

namespace roundel::bench {

int run_cuda_benchmark(const Options& /*options*/, Runtime& /*runtime*/) {
  fail(ErrorCode::unsupported, "--device cuda needs a build with CUDA");
}

}  // namespace roundel::bench
