#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/process.h"
#include "control/topology/topology.h"

namespace roundel {

/// A timeline on disk. Each write ends with the closing bracket and the next one covers it, so the
/// file is whole whenever a reader or a crash comes.
class TimelineFile {
 public:
  TimelineFile(const std::string& path, std::int64_t most_bytes, const Topology& topology);

  const std::string& path() const { return path_; }
  Clock::time_point origin() const { return origin_; }
  bool is_full() const { return is_full_; }
  /// Takes lines that each end in a comma, or as many of them as fit. A failure makes it full.
  void append(std::string_view events);

 private:
  void write_before_bracket(std::string text);

  std::string path_;
  std::int64_t most_bytes_;
  Descriptor file_;
  Clock::time_point origin_;
  /// Without the bracket.
  std::int64_t size_ = 0;
  bool is_full_ = false;
};

}  // namespace roundel
