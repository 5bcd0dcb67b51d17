#include "collectives/cuda/compatibility.h"

#include "base/errors.h"
#include "base/module.h"

namespace roundel {

GpuDriver& load_gpu_driver() { return load_module<GpuDriver>("cuda"); }

void check_driver(const GpuVersions& versions) {
  if (versions.driver == 0) {
    fail(ErrorCode::device, "no NVIDIA driver is installed: libcuda.so.1 cannot be loaded");
  }
  // A driver supports every minor release of its major CUDA version.
  if (versions.driver / 1000 < versions.runtime / 1000) {
    fail(ErrorCode::device,
         "the NVIDIA driver runs CUDA {} at most, but Roundel was built with CUDA {}; update the "
         "driver, or rebuild Roundel with an older CUDA",
         cuda_version_text(versions.driver), cuda_version_text(versions.runtime));
  }
}

std::shared_ptr<GpuApi> open_checked(GpuDriver& driver, int device) {
  const GpuVersions versions = driver.versions();
  check_driver(versions);
  if (const int count = driver.device_count(); device >= count) {
    fail(ErrorCode::device, "there is no GPU {}: this process sees {}", device, count);
  }
  std::shared_ptr<GpuApi> api = driver.open(device);
  if (const GpuInfo info = api->info(); info.architecture < versions.oldest_architecture) {
    fail(
        ErrorCode::device,
        "GPU {} ({}) is sm_{}, but this build of Roundel, made with CUDA {}, needs sm_{} or newer; "
        "CUDA 12 builds for sm_60 and up, unless CUDAARCHS narrows that",
        device, info.name, info.architecture, cuda_version_text(versions.runtime),
        versions.oldest_architecture);
  }
  return api;
}

std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::string nccl_version_text(int version) {
  const int major_unit = version < 10000 ? 1000 : 10000;  // The scheme changed with 2.9.
  return fmt::format("{}.{}.{}", version / major_unit, version % major_unit / 100, version % 100);
}

}  // namespace roundel
