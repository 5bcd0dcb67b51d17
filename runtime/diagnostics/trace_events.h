// Formats events in Chrome's trace event format. docs/reference/formats.md describes them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "control/topology/topology.h"
#include "runtime/diagnostics/trace_buffer.h"

namespace roundel {

/// The file's first event, which names the format and the job, and gives the current time as the
/// origin.
std::string opening_event(const Topology& topology);
/// An event that marks the time from which a rank's events are missing.
std::string truncation_event(int rank, Clock::duration time);

/// Formats a rank's `TraceBatch`es as events, each on a line that ends in a comma.
class TraceEvents {
 public:
  explicit TraceEvents(const Topology& topology);

  /// `origin` is when the timeline began, by this rank's clock.
  std::string format(const TraceBatch& batch, Clock::time_point origin);

 private:
  /// A double holds eighths of a microsecond exactly, so spans still nest once they are parsed.
  using Ticks = std::chrono::duration<std::int64_t, std::ratio<1, 8'000'000>>;

  /// Rows of a viewer, in which spans may nest but not overlap.
  struct Lanes {
    std::string_view title;
    int first_id;
    std::vector<Ticks> ends{};
    std::size_t last_used = 0;
  };

  Ticks ticks_of(Clock::time_point time) const;
  /// Returns the id of a lane that is free for that span.
  int place(Lanes& lanes, Ticks from, Ticks to);
  void add_operation(const OperationRecord& entry, const PhaseTimes& phases);
  /// `name` is a JSON string, and `args` are JSON fields without braces.
  void add_span(std::string_view name, int lane, Ticks from, Ticks to, std::string_view args = "");

  int rank_;
  Clock::time_point origin_;
  Lanes threads_{"program", 1};
  Lanes steps_{"steps", 1000};
  Lanes operations_{"operations", 1001};
  std::string text_;
};

}  // namespace roundel
