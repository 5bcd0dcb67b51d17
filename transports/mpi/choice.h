// MPI comes in two families that differ in their ABI. Each has its module, and a process uses one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace roundel {

enum class MpiFamily : std::uint8_t { open_mpi, mpich };

/// What the environment shows of a launcher that MPI ranks could have come from.
struct MpiLauncher {
  std::string name;
  MpiFamily family{};
  /// Whether it is one family's own, and not a process manager that may serve either.
  bool is_exclusive = false;
  /// Not all of them tell.
  std::optional<int> size{};
  /// Whether this process is known not to be the first.
  bool has_peers = false;
};

/// For srun, only if it offers a process management interface.
std::optional<MpiLauncher> find_mpi_launcher();

/// Whether `load_mpi_module` would find a module and a library of that family.
bool can_use_mpi(MpiFamily family);
/// Whether somebody in this process has called MPI_Init.
bool mpi_is_started();

/// For `roundel info`. Throws why the family cannot be used.
std::string describe_mpi(MpiFamily family);

}  // namespace roundel
