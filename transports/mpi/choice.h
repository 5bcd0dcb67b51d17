// Chooses which MPI to load. Open MPI and the MPICH family have different ABIs, so each has its own
// module, and a process uses only one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace roundel {

enum class MpiFamily : std::uint8_t { open_mpi, mpich };

/// The MPI launcher that started this process, as detected from the environment.
struct MpiLauncher {
  std::string name;
  MpiFamily family{};
  /// Whether it serves only that family. A process manager such as srun may serve either.
  bool is_exclusive = false;
  /// The job's size, if the launcher provides it.
  std::optional<int> size{};
  /// Whether this process is known to have a rank above 0.
  bool has_peers = false;
};

/// srun counts only if it offers PMI or PMIx.
std::optional<MpiLauncher> find_mpi_launcher();

/// Whether `load_mpi_module` would find a module and a library of that family.
bool can_use_mpi(MpiFamily family);
/// Whether MPI_Init has been called in this process.
bool mpi_is_started();

/// For `roundel info`. Throws with the reason if the family cannot be used.
std::string describe_mpi(MpiFamily family);

}  // namespace roundel
