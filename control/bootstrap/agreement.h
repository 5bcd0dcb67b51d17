#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "control/bootstrap/bootstrap.h"
#include "control/topology/topology.h"
#include "roundel/error.h"

namespace roundel {

/// What the members said of a step that must succeed on all, or on none. All hold the same.
struct Agreement {
  /// A member's message: its problem, or what the others should know.
  static std::string encode(const std::optional<Error>& problem, std::string_view statement);
  /// Takes the next member's message.
  void hear(std::string_view message);

  /// The statements, or else the problem is thrown.
  const std::vector<std::string>& require() const;

  /// That of the first member which had one.
  std::optional<Error> problem;
  /// By member.
  std::vector<std::string> statements;
};

/// Has every rank try a step of start-up, which returns its statement or throws. The problem names
/// its rank.
Agreement try_on_all(Bootstrap& bootstrap, const Topology& topology,
                     const std::function<std::string()>& step);

}  // namespace roundel
