#pragma once

#include <memory>

#include "transports/verbs/module.h"
#include "transports/verbs/ports.h"

namespace roundel::verbs {

/// Opens the verbs fabric on the chosen port.
std::unique_ptr<Fabric> open_fabric(PortChoice choice, const VerbsOptions& options);

}  // namespace roundel::verbs
