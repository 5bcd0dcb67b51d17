#include "base/module.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/errors.h"

namespace roundel {
namespace {

std::filesystem::path own_folder() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_folder), &self);
  return std::filesystem::absolute(self.dli_fname).parent_path();
}

// Found at load time, before the program can change its working directory.
const std::filesystem::path kFolder = own_folder();

std::filesystem::path path_of(const std::string& name) {
  return kFolder / ("libroundel_" + name + ".so");
}

}  // namespace

bool module_is_built(const std::string& name) { return std::filesystem::exists(path_of(name)); }

void* module_entry(const std::string& name) {
  if (!module_is_built(name)) {
    fail(ErrorCode::unsupported,
         "Roundel was built without its {} module; install that backend's headers and reinstall",
         name);
  }
  void* library = dlopen(path_of(name).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry =
      library != nullptr ? dlsym(library, ("roundel_" + name + "_module").c_str()) : nullptr;
  if (entry == nullptr)
    fail(ErrorCode::unsupported, "cannot load the {} module: {}", name, dlerror());
  return entry;
}

}  // namespace roundel
