#include "runtime/journal/journal.h"

#include <strings.h>

#include <algorithm>
#include <filesystem>

#include "base/errors.h"
#include "runtime/journal/desk.h"

namespace roundel {
namespace {

/// Null on a rank that has joined, and only stands in.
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

Journal::Blocked::Blocked(Journal& journal, const Operation& operation)
    : journal_(journal),
      since_(journal.tape_.is_running() && operation.trail.is_blocking
                 ? operation.trail.serial.submitted
                 : Clock::now()) {
  journal_.recorder_.begin_blocking();
}

Journal::Blocked::~Blocked() {
  const Clock::time_point now = Clock::now();
  journal_.recorder_.end_blocking(now - since_);
  if (journal_.tape_.is_running()) journal_.tape_.add_blocked(since_, now);
}

Journal::Journal(JournalContext context)
    : context_(std::move(context)),
      dumper_(recorder_, context_.topology, context_.settings.dump_dir) {
  const Settings& settings = context_.settings;
  const bool has_timeline =
      !settings.timeline.empty() && strcasecmp(settings.timeline.c_str(), "DYNAMIC") != 0;
  const bool marks_cycles = settings.timeline_mark_cycles != 0;
  // The program does not wait for rank 0's call.
  if (has_timeline && context_.topology.rank > 0) tape_.start(marks_cycles);
  const auto on_death = [this](const Error& death) { announce(note_failure(death, false)); };
  const auto on_sigterm = [this] { announce(try_to_dump()); };
  desk_ = std::make_unique<Desk>(context_, recorder_, tape_, dumper_, on_death, on_sigterm);
  if (has_timeline) start_timeline(timeline_path(settings), marks_cycles);
}

Journal::~Journal() = default;

void Journal::note_submitted(Operation& operation, SetLog& set, bool is_blocking) {
  operation.trail.is_blocking = is_blocking;
  recorder_.open(operation, set, time_to_record());
}

void Journal::note_announced(SetLog& set, std::span<Operation* const> operations) {
  const Clock::time_point now = Clock::now();
  recorder_.announce(set, now);
  if (!tape_.is_running()) return;
  tape_.add_cycle(now);
  for (Operation* operation : operations) operation->trail.phases.announced = now;
}

void Journal::note_matched(SetLog& set, std::span<const Match> ready, Clock::time_point arrival,
                           bool waits_on) {
  recorder_.match(set, ready, waits_on, arrival);
  if (!tape_.is_running()) return;
  const Clock::time_point now = Clock::now();
  for_each_local(ready, [&](Operation& operation) {
    operation.trail.phases.answered = arrival;
    operation.trail.phases.matched = now;
  });
}

void Journal::begin_transfer(std::span<const Match> batch) {
  Operation* const first = first_local(batch);
  if (first == nullptr) return;
  Phases& leading = first->trail.phases;
  leading.began = Clock::now();
  if (!tape_.is_running()) return;
  leading.batch_bytes = 0;
  for_each_local(batch, [&](Operation& operation) {
    operation.trail.phases.began = leading.began;
    leading.batch_bytes += operation.bytes;
  });
}

void Journal::end_transfer(std::span<const Match> batch) {
  const Operation* const first = first_local(batch);
  if (first == nullptr) return;
  const Clock::time_point now = Clock::now();
  recorder_.count_transfer(now - first->trail.phases.began);
  if (!tape_.is_running()) return;
  for_each_local(batch, [&](Operation& operation) { operation.trail.phases.transferred = now; });
}

void Journal::note_finished(std::span<Operation* const> operations) {
  const Clock::time_point now = time_to_record();
  recorder_.close(operations, now);
  if (tape_.is_running()) tape_.add_finished(operations, now);
}

std::string Journal::note_failure(const Error& error, bool is_own) {
  if (is_own) has_failed_ = true;
  // To an elastic job a loss is routine, and worth a record only if a folder was named for it.
  const bool is_routine = context_.settings.generation >= 0 && error.code() == ErrorCode::peer_lost;
  if (is_routine && context_.settings.dump_dir.empty()) return "";
  if (dumper_.note_failure(error, is_own)) ask_all_to_dump(context_.health.board(), error);
  return try_to_dump();
}

std::string Journal::try_to_dump() const {
  try {
    dumper_.dump();
    return fmt::format("The flight recorder is in {0}; `roundel report {0}` explains it.",
                       dumper_.folder());
  } catch (...) {
    return fmt::format("The flight recorder is lost: {}.", current_error().what());
  }
}

void Journal::announce(const std::string& record) const {
  if (record.empty()) return;
  context_.log(LogLevel::info, "{}", record);
  context_.agent.note(record);
}

void Journal::close() {
  const std::scoped_lock lock(desk_mutex_);
  if (!desk_) return;
  // These errors end only an operation, but if nothing followed, they have ended the program.
  for (const Entry& last : recorder_.snapshot(has_failed_ ? 0 : 1, 0).operations) {
    if (last.error == ErrorCode::peer_lost || last.error == ErrorCode::mismatch ||
        last.error == ErrorCode::non_finite) {
      announce(note_failure({*last.error, last.message}));
    }
  }
  desk_.reset();
}

// Rank 0 has the others record, so a program may make these calls there alone or everywhere.
void Journal::start_timeline(const std::string& path, bool marks_cycles) {
  const std::scoped_lock lock(desk_mutex_);
  if (!desk_) fail(ErrorCode::not_running, "Roundel has been shut down");
  if (context_.topology.rank != 0) return;
  desk_->collector().start(path, context_.settings.timeline_bytes, marks_cycles);
}

void Journal::stop_timeline() {
  const std::scoped_lock lock(desk_mutex_);
  if (desk_) desk_->collector().stop();
}

}  // namespace roundel
