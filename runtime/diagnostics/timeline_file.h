#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/process.h"
#include "control/topology/topology.h"

namespace roundel {

/// Writes a timeline to disk. Each write ends with the closing bracket, and the next write
/// overwrites that bracket, so the file is valid JSON at any time, even after a crash.
class TimelineFile {
 public:
  TimelineFile(const std::string& path, std::int64_t most_bytes, const Topology& topology);

  const std::string& path() const { return path_; }
  Clock::time_point origin() const { return origin_; }
  bool is_full() const { return is_full_; }
  /// Appends as many lines as fit. Each must end in a comma. After a failed write the file counts
  /// as full.
  void append(std::string_view events);

 private:
  void write_before_bracket(std::string text);

  std::string path_;
  std::int64_t most_bytes_;
  Descriptor file_;
  Clock::time_point origin_;
  /// The file's size without the closing bracket.
  std::int64_t size_ = 0;
  bool is_full_ = false;
};

}  // namespace roundel
