#include "transports/mpi/choice.h"

#include "base/errors.h"
#include "base/module.h"
#include "control/bootstrap/variables.h"
#include "transports/mpi/libraries.h"
#include "transports/mpi/module.h"

namespace roundel {
namespace {

std::string module_name(MpiFamily family) { return family == MpiFamily::mpich ? "mpich" : "mpi"; }

std::string family_name(MpiFamily family) {
  return family == MpiFamily::mpich ? "the MPICH family" : "Open MPI";
}

MpiModule& open_mpi_module(MpiFamily family) {
  if (module_is_built(module_name(family))) load_mpi_library(family);
  return load_module<MpiModule>(module_name(family));
}

MpiModule& choose_mpi_module() {
  if (const std::optional<MpiLibrary> own = programs_mpi_library()) {
    return open_mpi_module(own->family);
  }
  const std::optional<MpiLauncher> launcher = find_mpi_launcher();
  const MpiFamily wanted = launcher ? launcher->family : MpiFamily::open_mpi;
  const MpiFamily other = wanted == MpiFamily::mpich ? MpiFamily::open_mpi : MpiFamily::mpich;
  try {
    return open_mpi_module(wanted);
  } catch (const Error& error) {
    if (!can_use_mpi(other)) throw;
    if (!launcher || !launcher->is_exclusive) return open_mpi_module(other);
    fail(ErrorCode::unsupported,
         "this job was started by {}, but Roundel can only use {} here ({}); start it with that "
         "MPI's launcher or with `roundel run`",
         launcher->name, family_name(other), error.what());
  }
}

}  // namespace

std::optional<MpiLauncher> find_mpi_launcher() {
  if (const std::optional<int> size = env_number("OMPI_COMM_WORLD_SIZE")) {
    return MpiLauncher{"Open MPI's mpirun", MpiFamily::open_mpi, true, size};
  }
  const bool has_peers = env_number("PMI_ID") > 0 || env_number("PMIX_RANK") > 0;
  if (env_is_set("MPI_LOCALNRANKS")) {
    return MpiLauncher{"the mpiexec of MPICH or Intel MPI", MpiFamily::mpich, true,
                       env_number("PMI_SIZE"), has_peers};
  }
  if (const std::optional<int> size = env_number("PMI_SIZE")) {
    return MpiLauncher{"a launcher that sets PMI_SIZE", MpiFamily::mpich, false, size};
  }
  if (env_is_set("PMIX_RANK")) {
    return MpiLauncher{"a launcher that sets PMIX_RANK", MpiFamily::open_mpi, false,
                       env_number("SLURM_STEP_NUM_TASKS"), has_peers};
  }
  return std::nullopt;
}

bool can_use_mpi(MpiFamily family) {
  try {
    describe_mpi(family);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool mpi_is_started() {
  const std::optional<MpiLibrary> own = programs_mpi_library();
  return own && own->is_started;
}

std::string describe_mpi(MpiFamily family) {
  const std::optional<MpiLibrary> own = programs_mpi_library();
  if (own && own->family != family) {
    fail(ErrorCode::unsupported, "this process already uses {}", family_name(own->family));
  }
  if (own || !module_is_built(module_name(family))) {
    return open_mpi_module(family).library_version();
  }
  // Loading MPICH may load UCX, which hooks signals and malloc. A mere query must not do that.
  return family == MpiFamily::mpich ? find_mpich_library() : open_mpi_version();
}

MpiModule& load_mpi_module() {
  static MpiModule& module = choose_mpi_module();
  return module;
}

}  // namespace roundel
