#pragma once

#include <memory>

#include "transports/verbs/module.h"
#include "transports/verbs/ports.h"

namespace roundel::verbs {

std::unique_ptr<Fabric> open_fabric(Choice choice, const VerbsOptions& options);

}  // namespace roundel::verbs
