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
/// Loads the program's own MPI library, or else `find_mpich_library()`, with global symbols.
void load_mpich_library();

}  // namespace roundel
