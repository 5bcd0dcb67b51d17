#include "runtime/diagnostics/diagnostics.h"

#include <strings.h>

#include <algorithm>
#include <filesystem>

#include "base/errors.h"
#include "runtime/diagnostics/debug_server.h"

namespace roundel {
namespace {

/// Null on a rank that has joined, which has no operation of its own.
Operation* first_local(std::span<const Match> batch) {
  const auto found = std::ranges::find_if(batch, [](const Match& one) { return one.local; });
  return found != batch.end() ? found->local : nullptr;
}

/// Later generations of an elastic job leave the first one's file alone: run.json, run.1.json.
std::string timeline_path(const Settings& settings) {
  std::filesystem::path path = settings.timeline;
  if (settings.generation <= 0) return path;
  return path.replace_extension(
      fmt::format("{}{}", settings.generation, path.extension().string()));
}

template <class Visit>
void for_each_local(std::span<const Match> matches, Visit visit) {
  for (const Match& match : matches) {
    if (match.local != nullptr) visit(*match.local);
  }
}

}  // namespace

Diagnostics::Blocked::Blocked(Diagnostics& diagnostics, const Operation& operation)
    : diagnostics_(diagnostics),
      operation_(operation),
      since_(diagnostics.trace_buffer_.is_running() && operation.trace.is_blocking
                 ? operation.trace.order.submitted
                 : Clock::now()) {
  diagnostics_.recorder_.begin_blocking(operation, since_);
}

Diagnostics::Blocked::~Blocked() {
  const Clock::time_point now = Clock::now();
  diagnostics_.recorder_.end_blocking(operation_, since_, now);
  if (diagnostics_.trace_buffer_.is_running()) diagnostics_.trace_buffer_.add_blocked(since_, now);
}

Diagnostics::Diagnostics(DiagnosticsContext context)
    : context_(std::move(context)),
      dumper_(recorder_, context_.topology, context_.settings.dump_dir) {
  const Settings& settings = context_.settings;
  const bool has_timeline =
      !settings.timeline.empty() && strcasecmp(settings.timeline.c_str(), "DYNAMIC") != 0;
  const bool marks_cycles = settings.timeline_mark_cycles != 0;
  // Start recording now, so that the program need not wait for rank 0 to connect.
  if (has_timeline && context_.topology.rank > 0) trace_buffer_.start(marks_cycles);
  const auto on_death = [this](const Error& death) { announce(note_failure(death, false)); };
  const auto on_sigterm = [this] { announce(try_to_dump()); };
  debug_server_ = std::make_unique<DebugServer>(context_, recorder_, trace_buffer_, dumper_,
                                                on_death, on_sigterm);
  if (has_timeline) start_timeline(timeline_path(settings), marks_cycles);
}

Diagnostics::~Diagnostics() = default;

void Diagnostics::note_submitted(Operation& operation, SetRecord& set, bool is_blocking) {
  operation.trace.is_blocking = is_blocking;
  recorder_.open(operation, set, time_to_record());
}

void Diagnostics::note_announced(SetRecord& set, std::span<Operation* const> operations) {
  const Clock::time_point now = Clock::now();
  recorder_.announce(set, now);
  if (!trace_buffer_.is_running()) return;
  trace_buffer_.add_cycle(now);
  for (Operation* operation : operations) operation->trace.phases.announced = now;
}

void Diagnostics::note_matched(SetRecord& set, std::span<const Match> ready,
                               Clock::time_point arrival, bool waits_on) {
  recorder_.match(set, ready, waits_on, arrival);
  if (!trace_buffer_.is_running()) return;
  const Clock::time_point now = Clock::now();
  for_each_local(ready, [&](Operation& operation) {
    operation.trace.phases.answered = arrival;
    operation.trace.phases.matched = now;
  });
}

void Diagnostics::begin_transfer(std::span<const Match> batch) {
  Operation* const first = first_local(batch);
  if (first == nullptr) return;
  PhaseTimes& leading = first->trace.phases;
  leading.began = Clock::now();
  if (!trace_buffer_.is_running()) return;
  leading.batch_bytes = 0;
  for_each_local(batch, [&](Operation& operation) {
    operation.trace.phases.began = leading.began;
    leading.batch_bytes += operation.bytes;
  });
}

void Diagnostics::end_transfer(std::span<const Match> batch) {
  const Operation* const first = first_local(batch);
  if (first == nullptr) return;
  const Clock::time_point now = Clock::now();
  recorder_.count_transfer(now - first->trace.phases.began);
  if (!trace_buffer_.is_running()) return;
  for_each_local(batch, [&](Operation& operation) { operation.trace.phases.transferred = now; });
}

void Diagnostics::note_finished(std::span<Operation* const> operations) {
  const Clock::time_point now = time_to_record();
  recorder_.close(operations, now);
  if (trace_buffer_.is_running()) trace_buffer_.add_finished(operations, now);
}

void Diagnostics::count_step(const void* optimizer) {
  const Clock::time_point now = Clock::now();
  const std::optional<std::int64_t> step = recorder_.count_step(optimizer, now);
  if (step && trace_buffer_.is_running()) trace_buffer_.end_step(*step, now);
}

std::string Diagnostics::note_failure(const Error& error, bool is_own) {
  if (is_own) has_failed_ = true;
  // A lost peer is routine in an elastic job, so dump only if the user has set a dump folder.
  const bool is_routine = context_.settings.generation >= 0 && error.code() == ErrorCode::peer_lost;
  if (is_routine && context_.settings.dump_dir.empty()) return "";
  if (dumper_.note_failure(error, is_own)) ask_all_to_dump(context_.health.status_store(), error);
  return try_to_dump();
}

std::string Diagnostics::try_to_dump() const {
  try {
    dumper_.dump();
    return fmt::format("The flight recorder is in {0}; `roundel report {0}` explains it.",
                       dumper_.folder());
  } catch (...) {
    return fmt::format("The flight recorder is lost: {}.", current_error().what());
  }
}

void Diagnostics::announce(const std::string& record) const {
  if (record.empty()) return;
  context_.log(LogLevel::info, "{}", record);
  context_.agent.note(record);
}

void Diagnostics::close() {
  const std::scoped_lock lock(debug_server_mutex_);
  if (!debug_server_) return;
  // These errors fail only one operation. But if it was the last one, the error probably ended the
  // program.
  for (const OperationRecord& last : recorder_.snapshot(has_failed_ ? 0 : 1, 0).operations) {
    if (last.error == ErrorCode::peer_lost || last.error == ErrorCode::mismatch ||
        last.error == ErrorCode::non_finite) {
      announce(note_failure({*last.error, last.message}));
    }
  }
  debug_server_.reset();
}

// Rank 0 tells the other ranks to record, so a program may call this on rank 0 alone or on all
// ranks.
void Diagnostics::start_timeline(const std::string& path, bool marks_cycles) {
  const std::scoped_lock lock(debug_server_mutex_);
  if (!debug_server_) fail(ErrorCode::not_running, "Roundel has been shut down");
  if (context_.topology.rank != 0) return;
  debug_server_->timeline_collector().start(path, marks_cycles);
}

void Diagnostics::stop_timeline() {
  const std::scoped_lock lock(debug_server_mutex_);
  if (debug_server_) debug_server_->timeline_collector().stop();
}

}  // namespace roundel
