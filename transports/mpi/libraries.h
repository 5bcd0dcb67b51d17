// Finds the MPI libraries that are loaded in this process or installed on this machine.
#pragma once

#include <optional>
#include <string>

#include "transports/mpi/choice.h"

namespace roundel {

struct MpiLibrary {
  std::string path;
  MpiFamily family{};
  bool is_started = false;
};

/// The library that this process must use, because it is initialized or its symbols are global.
std::optional<MpiLibrary> programs_mpi_library();

/// The path of a library of the MPICH family, if possible the launcher's. Throws if there is none.
std::string find_mpich_library();
/// Such as "Open MPI v4.1.4". Throws if Open MPI is not installed.
std::string open_mpi_version();

/// Loads the program's own MPI library, or else one of that family, with global symbols. The
/// modules need that, since they link to no MPI, and so may Open MPI's plug-ins.
void load_mpi_library(MpiFamily family);

}  // namespace roundel
