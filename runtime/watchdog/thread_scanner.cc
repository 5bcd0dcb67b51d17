#include "runtime/watchdog/thread_scanner.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace roundel {
namespace {

/// Returns the threads' folders in /proc, or none if /proc cannot be read.
std::vector<std::string> list_threads() {
  std::vector<std::string> threads;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    threads.push_back(entry.path());
  }
  return threads;
}

}  // namespace

ThreadScanner::ThreadScanner() : was_alone_(list_threads().size() == 1) {}

// New threads are certain not to be the program's only if the program had a single thread before.
void ThreadScanner::exclude_new_threads() {
  if (!was_alone_) return;
  excluded_ = list_threads();
  std::erase(excluded_, "/proc/self/task/" + std::to_string(gettid()));
}

Caller ThreadScanner::operator()() const {
  std::string program;
  std::ifstream("/proc/self/comm") >> program;
  const auto may_call = [&](const std::string& thread) {
    std::string name;
    std::ifstream(thread + "/comm") >> name;
    // A program's threads are named after its executable, whose name may also start with "roundel".
    const bool is_helper = name.starts_with("roundel") && name != program;
    return !is_helper && std::ranges::count(excluded_, thread) == 0;
  };
  Caller caller;
  for (const std::filesystem::path thread : list_threads()) {
    if (may_call(thread)) caller.thread_ids.push_back(std::stoi(thread.filename()));
  }
  return caller;
}

}  // namespace roundel
