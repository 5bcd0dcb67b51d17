// The MPI libraries in this process and on this machine.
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

/// The one that this process is committed to: it is started, or its symbols are global.
std::optional<MpiLibrary> programs_mpi_library();

/// The path of a library of the MPICH family, if possible the launcher's. Throws if there is none.
std::string find_mpich_library();
/// Makes global the symbols of the program's library, or else of that one.
void load_mpich_library();

}  // namespace roundel
