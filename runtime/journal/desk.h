#pragma once

#include "base/log.h"
#include "runtime/journal/collector.h"
#include "runtime/journal/courier.h"
#include "runtime/journal/dump.h"
#include "runtime/journal/inquiries.h"
#include "runtime/journal/journal_context.h"
#include "runtime/process/sigterm.h"

namespace roundel {

/// The journal's thread, which answers for a rank whatever the program is doing. Its callers are
/// `roundel status`, on a local socket that only this user gets through to, and rank 0's timeline.
class Desk {
 public:
  /// `on_death` is called once if a peer's process is gone, which a busy rank would not notice.
  /// `on_sigterm` is called just before that signal ends the process.
  Desk(const JournalContext& context, const Recorder& recorder, Tape& tape, Dumper& dumper,
       std::function<void(const Error&)> on_death, std::function<void()> on_sigterm);
  Desk(const Desk&) = delete;
  Desk& operator=(const Desk&) = delete;
  /// Completes the timeline.
  ~Desk();

  Collector& collector() { return collector_; }

 private:
  Task<> answer_calls(Socket listener);
  Task<> attend(Socket socket);
  /// Looks for what comes without a wake-up.
  Task<> make_rounds();

  const JournalContext& context_;
  std::function<void(const Error&)> on_death_;
  std::function<void()> on_sigterm_;
  std::optional<SigtermWatch> sigterm_;
  Reactor reactor_;
  StackResponder stacks_;
  Inquiries inquiries_;
  Courier courier_;
  Collector collector_;
};

}  // namespace roundel
