#include "transports/mpi/libraries.h"

#include <dlfcn.h>
#include <sys/socket.h>

#include <filesystem>
#include <sstream>
#include <vector>

#include "base/errors.h"
#include "control/bootstrap/variables.h"

namespace roundel {
namespace {

std::optional<MpiLibrary> mpi_library_in(void* scope) {
  void* initialized = dlsym(scope, "PMPI_Initialized");
  Dl_info library{};
  if (initialized == nullptr || dladdr(initialized, &library) == 0) return std::nullopt;
  int is_started = 0;
  reinterpret_cast<int (*)(int*)>(initialized)(&is_started);
  const bool is_open_mpi = dlsym(scope, "ompi_mpi_comm_world") != nullptr;
  return MpiLibrary{library.dli_fname, is_open_mpi ? MpiFamily::open_mpi : MpiFamily::mpich,
                    is_started != 0};
}

/// mpiexec's proxy holds the other end of PMI_FD, and is installed in PREFIX/bin.
std::filesystem::path launchers_prefix() {
  ucred proxy{};
  socklen_t size = sizeof proxy;
  getsockopt(env_number("PMI_FD").value_or(-1), SOL_SOCKET, SO_PEERCRED, &proxy, &size);
  std::error_code unknown;
  const auto program =
      std::filesystem::read_symlink(fmt::format("/proc/{}/exe", proxy.pid), unknown);
  return program.parent_path().parent_path();
}

std::vector<std::filesystem::path> mpich_folders() {
  std::vector<std::filesystem::path> folders;
  if (const std::filesystem::path prefix = launchers_prefix(); !prefix.empty()) {
    folders = {prefix / "lib", prefix / "lib/release", prefix / "lib64"};
  }
  std::istringstream search_path(env_text("LD_LIBRARY_PATH") + ":" ROUNDEL_MPICH_FOLDER);
  for (std::string folder; std::getline(search_path, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

}  // namespace

std::optional<MpiLibrary> programs_mpi_library() {
  for (const char* name : {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"}) {
    void* handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    std::optional<MpiLibrary> library = mpi_library_in(handle);
    dlclose(handle);
    if (library && library->is_started) return library;
  }
  return mpi_library_in(RTLD_DEFAULT);
}

std::string find_mpich_library() {
  for (const std::filesystem::path& folder : mpich_folders()) {
    for (const char* name : {"libmpi.so.12", "libmpich.so.12", "libmpich.so"}) {
      if (access((folder / name).c_str(), R_OK) == 0) return folder / name;
    }
  }
  fail(ErrorCode::unsupported,
       "neither libmpi.so.12 nor libmpich.so.12 was found; add its folder to LD_LIBRARY_PATH");
}

void load_mpich_library() {
  const std::optional<MpiLibrary> own = programs_mpi_library();
  const std::string path = own ? own->path : find_mpich_library();
  if (dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr) {
    fail(ErrorCode::unsupported, "cannot load MPI: {}", dlerror());
  }
}

}  // namespace roundel
