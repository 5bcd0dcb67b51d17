// Loads optional backends (MPI, verbs, CUDA). Each is a shared library in the same folder as the
// core library, and is loaded on first use.
#pragma once

#include <string>

namespace roundel {

bool module_is_built(const std::string& name);

/// The address of `roundel_<name>_module` in `libroundel_<name>.so`, which then stays loaded.
/// Throws `unsupported` with the reason if it cannot be loaded.
void* module_entry(const std::string& name);

/// Loads the module and returns the object that its entry point provides.
template <class Module>
Module& load_module(const std::string& name) {
  return *reinterpret_cast<Module* (*)()>(module_entry(name))();
}

}  // namespace roundel
