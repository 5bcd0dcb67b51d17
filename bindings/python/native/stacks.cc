#include "stacks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <vector>

namespace roundel::python {
namespace {

namespace nb = nanobind;

constexpr std::chrono::milliseconds kTimeToGetGil{400};
constexpr std::size_t kMostFramesShown = 12;

bool has_handler(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

/// `faulthandler` lists the newest thread first, with its innermost frame first, after a line that
/// is not indented. This gives the order of a traceback, and leaves out threads with no frames.
std::string as_tracebacks(const std::string& dump) {
  std::vector<std::vector<std::string>> threads;
  std::istringstream lines(dump);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(' ')) threads.emplace_back();
    if (line.starts_with("  File ") && !threads.empty()) threads.back().push_back(line);
  }
  std::erase_if(threads, [](const auto& frames) { return frames.empty(); });
  std::string text;
  for (auto frames = threads.rbegin(); frames != threads.rend(); ++frames) {
    if (frames != threads.rbegin()) text += "In another thread:\n";
    for (std::size_t depth = frames->size(); depth-- > 0;) {
      // The innermost frames say what it is doing, and the outermost where in the script.
      if (depth < kMostFramesShown || depth + 3 >= frames->size()) {
        text += (*frames)[depth].substr(2) + "\n";
      } else if (depth == kMostFramesShown) {
        text += "...\n";
      }
    }
  }
  return text;
}

}  // namespace

PythonStacks& PythonStacks::instance() {
  static auto* const stacks = new PythonStacks;  // A runtime may shut down after the statics.
  return *stacks;
}

// Libraries count their real-time signals up from the first.
PythonStacks::PythonStacks() : file_(memfd_create("stacks", MFD_CLOEXEC)), signal_(SIGRTMAX - 3) {
  if (file_ < 0 || has_handler(signal_)) {
    signal_ = 0;
    return;
  }
  nb::module_::import_("faulthandler").attr("register")(signal_, file_, true);
}

std::string PythonStacks::describe() {
  const std::scoped_lock lock(mutex_);
  const auto is_written = [this](std::chrono::milliseconds time) {
    return writer_.wait_for(time) == std::future_status::ready;
  };
  // An earlier writer may still be waiting, and then serves this call too.
  if (!writer_.valid() || is_written({})) {
    take_text();
    writer_ = std::async(std::launch::async, [this] { write_with_gil(); });
  }
  if (!is_written(kTimeToGetGil)) write_without_gil();
  return as_tracebacks(take_text());
}

void PythonStacks::finish() {
  if (getpid() != process_) return;  // A forked child has no such thread.
  const std::scoped_lock lock(mutex_);
  writer_ = {};
}

void PythonStacks::write_with_gil() {
  const nb::gil_scoped_acquire acquire;
  const std::scoped_lock lock(writing_);
  try {
    nb::module_::import_("faulthandler").attr("dump_traceback")(file_, true);
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch): no stacks are shown.
  }
}

// The signal goes to this thread alone, so it interrupts none of the program's system calls.
void PythonStacks::write_without_gil() {
  if (signal_ == 0 || !has_handler(signal_)) return;
  const std::scoped_lock lock(writing_);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal_);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(signal_);
  pthread_sigmask(SIG_BLOCK, &only, nullptr);
}

std::string PythonStacks::take_text() const {
  std::string text(std::max<off_t>(lseek(file_, 0, SEEK_CUR), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file_, text.data(), text.size(), 0), 0));
  lseek(file_, 0, SEEK_SET);
  return text;
}

}  // namespace roundel::python
