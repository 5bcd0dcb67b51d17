#include "runtime/diagnostics/trace_events.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <utility>

#include "base/dtype.h"
#include "base/layout.h"
#include "runtime/diagnostics/dump.h"
#include "runtime/diagnostics/json_text.h"

namespace roundel {
namespace {

constexpr int kTimelineVersion = 1;

using Microseconds = std::chrono::duration<double, std::micro>;

std::string instant_event(std::string_view name, int rank, Microseconds time) {
  return fmt::format(R"({{"ph":"i","s":"p","name":"{}","pid":{},"tid":1,"ts":{:.3f}}},)"
                     "\n",
                     name, rank, std::max(time.count(), 0.0));
}

std::string naming_event(std::string_view kind, int rank, int lane, std::string_view name) {
  return fmt::format(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":{}}}}},)"
                     "\n",
                     kind, rank, lane, json_text(name));
}

std::string title_of(const OperationRecord& entry) {
  if (entry.name.empty() || entry.control != Control::none) {
    return fmt::format(R"("{}.noname.{}")", entry.action(), entry.order.index);
  }
  return json_text(fmt::format("{}.{}", entry.action(), entry.name));
}

std::string arguments_of(const OperationRecord& entry) {
  std::string args = fmt::format(R"("set":"{}")", label_of(entry.order.set));
  if (!entry.label.empty()) args += R"(,"label":)" + json_text(entry.label);
  if (entry.order.sequence >= 0) args += fmt::format(R"(,"seq":{})", entry.order.sequence);
  if (entry.tensors > 0) {
    args +=
        fmt::format(R"(,"dtype":"{}","shape":"{}")", name_of(entry.dtype), to_string(entry.shape));
  }
  if (entry.tensors > 1) args += fmt::format(R"(,"tensors":{})", entry.tensors);
  if (entry.error) args += R"(,"error":)" + json_text(entry.message);
  return args;
}

}  // namespace

std::string opening_event(const Topology& topology) {
  const auto date = std::chrono::system_clock::now().time_since_epoch();
  return fmt::format(
      R"({{"ph":"M","name":"roundel","pid":0,"args":{{"format":"roundel-timeline","version":{},)"
      R"("job":"{}","size":{},"start_time_since_epoch_in_micros":{}}}}})",
      kTimelineVersion, topology.name, topology.size(),
      std::chrono::floor<std::chrono::microseconds>(date).count());
}

std::string truncation_event(int rank, Clock::duration time) {
  return instant_event("TRUNCATED", rank, time);
}

TraceEvents::TraceEvents(const Topology& topology)
    : rank_(topology.rank),
      text_(naming_event("process", rank_, threads_.first_id,
                         fmt::format("rank {} on {}", rank_, topology.self().hostname))) {}

std::string TraceEvents::format(const TraceBatch& batch, Clock::time_point origin) {
  origin_ = origin;
  for (const auto& [entry, phases] : batch.operations) add_operation(entry, phases);
  for (const TraceBatch::Step& step : batch.steps) {
    // The origin moves a little as the clocks' offset is refined, which must not open a new lane.
    const Ticks from =
        std::max(ticks_of(step.from), steps_.ends.empty() ? Ticks() : steps_.ends[0]);
    const Ticks to = std::max(ticks_of(step.to), from);
    add_span(R"("STEP")", place(steps_, from, to), from, to,
             fmt::format(R"("step":{})", step.number));
  }
  for (const TraceBatch::Blocked& blocked : batch.blocked) {
    const Ticks from = ticks_of(blocked.from);
    const Ticks to = ticks_of(blocked.to);
    add_span(R"("BLOCKED")", place(threads_, from, to), from, to);
  }
  for (const Clock::time_point time : batch.cycles) {
    text_ += instant_event("CYCLE_START", rank_, time - origin);
  }
  if (batch.truncated_at) text_ += truncation_event(rank_, *batch.truncated_at - origin);
  return std::exchange(text_, {});
}

TraceEvents::Ticks TraceEvents::ticks_of(Clock::time_point time) const {
  return std::chrono::floor<Ticks>(std::max(time, origin_) - origin_);
}

int TraceEvents::place(Lanes& lanes, Ticks from, Ticks to) {
  std::vector<Ticks>& ends = lanes.ends;
  // In a burst each span overlaps the last, and searching from the top would take quadratic time.
  const bool is_in_burst = !ends.empty() && ends[lanes.last_used] > from;
  const auto free = std::find_if(ends.begin() + (is_in_burst ? lanes.last_used : 0), ends.end(),
                                 [from](Ticks end) { return end <= from; });
  lanes.last_used = free - ends.begin();
  const int id = lanes.first_id + static_cast<int>(lanes.last_used);
  if (free == ends.end()) {
    ends.emplace_back();
    text_ += naming_event("thread", rank_, id, lanes.title);
  }
  ends[lanes.last_used] = to;
  return id;
}

void TraceEvents::add_operation(const OperationRecord& entry, const PhaseTimes& phases) {
  const Ticks submitted = ticks_of(entry.order.submitted);
  const Ticks ended = std::max(submitted, ticks_of(*entry.ended));
  const int lane = place(operations_, submitted, ended);
  add_span(title_of(entry), lane, submitted, ended, arguments_of(entry));

  const auto is_timed = [](Clock::time_point time) { return time != Clock::time_point(); };
  // A phase that a failure cut short lasts to the end.
  const auto end_of = [&](Clock::time_point time) {
    return is_timed(time) ? std::clamp(ticks_of(time), submitted, ended) : ended;
  };
  std::string action = entry.action();
  for (char& letter : action) letter = static_cast<char>(std::toupper(letter));
  // It may have been matched before the timeline began, and a persistent collective never is.
  if (is_timed(phases.matched) || (entry.order.sequence < 0 && !is_timed(phases.began))) {
    add_span(fmt::format(R"("NEGOTIATE_{}")", action), lane, submitted, end_of(phases.matched));
    if (is_timed(phases.announced)) {
      add_span(R"("WAIT_FOR_PEERS")", lane, end_of(phases.announced), end_of(phases.answered));
    }
  }
  if (!is_timed(phases.began)) return;
  std::string args = entry.on_gpu ? R"("gpu":true)" : "";
  if (phases.batch_bytes >= 0) {
    args += fmt::format(R"({}"bytes":{})", args.empty() ? "" : ",", phases.batch_bytes);
  }
  add_span(fmt::format(R"("{}")", action), lane, end_of(phases.began), end_of(phases.transferred),
           args);
}

void TraceEvents::add_span(std::string_view name, int lane, Ticks from, Ticks to,
                           std::string_view args) {
  const auto out = std::back_inserter(text_);
  fmt::format_to(out, R"({{"ph":"X","name":{},"pid":{},"tid":{},"ts":{},"dur":{})", name, rank_,
                 lane, Microseconds(from).count(), Microseconds(to - from).count());
  if (!args.empty()) fmt::format_to(out, R"(,"args":{{{}}})", args);
  text_ += "},\n";
}

}  // namespace roundel
