// Backends live in libraries beside the core's own, and are loaded at their first use.
#pragma once

#include <string>

namespace roundel {

bool module_is_built(const std::string& name);

/// The address of `roundel_<name>_module` in `libroundel_<name>.so`, which then stays loaded.
/// Throws `unsupported` with the reason if it cannot be loaded.
void* module_entry(const std::string& name);

/// The object that this entry point returns.
template <class Module>
Module& load_module(const std::string& name) {
  return *reinterpret_cast<Module* (*)()>(module_entry(name))();
}

}  // namespace roundel
