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

/// The outcome of a step that must succeed on all ranks or fail on all. Every rank ends up with the
/// same `Agreement`.
struct Agreement {
  /// Encodes one member's message: its error if it had one, and its result.
  static std::string encode(const std::optional<Error>& problem, std::string_view statement);
  /// Adds the next member's message.
  void add_message(std::string_view message);

  /// Returns the results, or throws `problem` if there is one.
  const std::vector<std::string>& require() const;

  /// The error of the first member that had one.
  std::optional<Error> problem;
  /// Each member's result.
  std::vector<std::string> statements;
};

/// Runs a start-up step on every rank and allgathers the outcomes. The step returns a result or
/// throws. An error's message is prefixed with the rank on which it occurred.
Agreement try_on_all(Bootstrap& bootstrap, const Topology& topology,
                     const std::function<std::string()>& step);

}  // namespace roundel
