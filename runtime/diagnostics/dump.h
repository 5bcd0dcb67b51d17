// The flight recorder as JSON. docs/formats.md describes it.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "control/topology/topology.h"
#include "runtime/diagnostics/recorder.h"

namespace roundel {

/// The members "rank", "host" and "pid" of an object.
std::string whereabouts_json(const Topology& topology, int rank);
/// The members "time", "sets" and "operations".
std::string snapshot_json(const Snapshot& snapshot);

/// Writes a rank's dumps. Any thread may use it.
class Dumper {
 public:
  Dumper(const Recorder& recorder, const Topology& topology, const std::string& folder);

  const std::string& folder() const { return folder_; }
  /// Later dumps name the failure. Returns whether it is the first. A later one is ignored, unless
  /// it `is_own` and the first was only heard of.
  bool note_failure(const Error& error, bool is_own);
  /// It is "null" while there is none.
  std::string failure_json() const;
  /// Returns the file's path. An empty folder is the usual one.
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
