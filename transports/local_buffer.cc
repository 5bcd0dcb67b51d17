#include "transports/local_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/errors.h"
#include "control/topology/hardware.h"

namespace roundel {

void place_locally(std::span<std::byte> pages) {
  const CpuSet cpus = allowed_cpus();
  // An unbound rank has no node of its own, so skip the cost of loading hwloc.
  if (std::cmp_equal(cpus.count(), sysconf(_SC_NPROCESSORS_ONLN))) return;
  // Never destroyed, since a rank's threads may still be running while the process exits.
  static const auto& hardware = *new std::optional(Hardware::load(Hardware::Devices::without));
  if (hardware && hardware->cores_by_node(cpus).size() == 1) hardware->prefer_nodes_of(cpus, pages);
}

LocalBuffer::LocalBuffer(std::int64_t size) {
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail(ErrorCode::out_of_memory, "cannot allocate {} bytes", size);
  bytes_ = {static_cast<std::byte*>(data), static_cast<std::size_t>(size)};
  madvise(data, size, MADV_DONTFORK);
  place_locally(bytes_);
}

LocalBuffer::~LocalBuffer() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace roundel
