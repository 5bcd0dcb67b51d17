// Writes the flight recorder as JSON. docs/reference/formats.md describes the format.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "control/topology/topology.h"
#include "runtime/diagnostics/recorder.h"

namespace roundel {

/// The JSON fields "rank", "host" and "pid", without braces.
std::string rank_identity_json(const Topology& topology, int rank);
/// The JSON fields "time", "sets" and "operations", without braces.
std::string snapshot_json(const Snapshot& snapshot);

/// Writes a rank's dumps. Any thread may use it.
class Dumper {
 public:
  Dumper(const Recorder& recorder, const Topology& topology, const std::string& folder);

  const std::string& folder() const { return folder_; }
  /// Records the failure for later dumps, and returns whether it is the first. A later failure is
  /// ignored, unless it `is_own` and the first was not.
  bool note_failure(const Error& error, bool is_own);
  /// Returns "null" if there has been no failure.
  std::string failure_json() const;
  /// Returns the file's path. An empty `folder` means the default one.
  std::string dump(const std::string& folder = "") const;

 private:
  void make_folder(const std::string& folder) const;

  const Recorder& recorder_;
  const Topology& topology_;
  /// Empty if the user has named a folder.
  std::string private_folder_;
  std::string folder_;
  mutable std::mutex mutex_;
  std::optional<std::string> failure_json_;
  bool has_own_failure_ = false;
};

}  // namespace roundel
