#include "transports/mpi/libraries.h"

#include <dlfcn.h>
#include <sys/socket.h>

#include <array>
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

/// The folders of LD_LIBRARY_PATH, and then those of `more`, which has the same form.
std::vector<std::filesystem::path> library_folders(const char* more) {
  std::vector<std::filesystem::path> folders;
  std::istringstream search_path(env_text("LD_LIBRARY_PATH") + ":" + more);
  for (std::string folder; std::getline(search_path, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

std::vector<std::filesystem::path> mpich_folders() {
  std::vector<std::filesystem::path> folders = library_folders(ROUNDEL_MPICH_FOLDER);
  if (const std::filesystem::path prefix = launchers_prefix(); !prefix.empty()) {
    folders.insert(folders.begin(), {prefix / "lib", prefix / "lib/release", prefix / "lib64"});
  }
  return folders;
}

/// Open MPI has kept this name, and its ABI, since release 3.
constexpr const char* kOpenMpiLibrary = "libmpi.so.40";

void* load_open_mpi(int visibility) {
  // A copy that the program has loaded, as by importing mpi4py, must stay the only one.
  void* library = dlopen(kOpenMpiLibrary, RTLD_LAZY | RTLD_NOLOAD | visibility);
  if (library != nullptr) return library;
  std::string path = kOpenMpiLibrary;
  for (const std::filesystem::path& folder : library_folders(ROUNDEL_OPEN_MPI_FOLDER)) {
    if (access((folder / kOpenMpiLibrary).c_str(), R_OK) != 0) continue;
    path = folder / kOpenMpiLibrary;
    break;
  }
  library = dlopen(path.c_str(), RTLD_LAZY | visibility);
  if (library == nullptr) {
    fail(ErrorCode::unsupported,
         "cannot load Open MPI; install it, or add its folder to LD_LIBRARY_PATH ({})", dlerror());
  }
  return library;
}

}  // namespace

std::optional<MpiLibrary> programs_mpi_library() {
  for (const char* name : {kOpenMpiLibrary, "libmpi.so.12", "libmpich.so.12"}) {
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

std::string open_mpi_version() {
  // Its symbols stay local, or a mere query would commit the process to this MPI.
  const auto get_version = reinterpret_cast<int (*)(char*, int*)>(
      dlsym(load_open_mpi(RTLD_LOCAL), "PMPI_Get_library_version"));
  if (get_version == nullptr) fail(ErrorCode::unsupported, "cannot use Open MPI: {}", dlerror());
  std::array<char, 8192> text{};
  int length = 0;
  get_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find(','));
}

void load_mpi_library(MpiFamily family) {
  const std::optional<MpiLibrary> own = programs_mpi_library();
  if (!own && family == MpiFamily::open_mpi) {
    load_open_mpi(RTLD_GLOBAL);
    return;
  }
  const std::string path = own ? own->path : find_mpich_library();
  if (dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr) {
    fail(ErrorCode::unsupported, "cannot load MPI: {}", dlerror());
  }
}

}  // namespace roundel
