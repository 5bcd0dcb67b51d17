#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "roundel/error.h"
#include "transports/bootstrap.h"
#include "transports/topology.h"

namespace roundel {

/// The outcome of a step of start-up that every rank has tried. It is the same on all of them.
struct Consensus {
  /// `step` returns what the others should know, or throws.
  Consensus(Bootstrap& bootstrap, const Topology& topology,
            const std::function<std::string()>& step);

  /// The statements, or else the problem is thrown.
  const std::vector<std::string>& require() const;

  /// By rank.
  std::vector<std::string> statements;
  /// That of the first rank which had one, with its name.
  std::optional<Error> problem;
};

}  // namespace roundel
