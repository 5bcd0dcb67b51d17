#include "runtime/watchdog/thread_census.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace roundel {
namespace {

/// Their folders in /proc. None if that cannot be read.
std::vector<std::string> list_threads() {
  std::vector<std::string> threads;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    threads.push_back(entry.path());
  }
  return threads;
}

}  // namespace

ThreadCensus::ThreadCensus() : was_alone_(list_threads().size() == 1) {}

// Only if the program had no other thread is it certain that the new ones are not its own.
void ThreadCensus::discount_new_threads() {
  if (!was_alone_) return;
  discounted_ = list_threads();
  std::erase(discounted_, "/proc/self/task/" + std::to_string(gettid()));
}

Caller ThreadCensus::operator()() const {
  std::string program;
  std::ifstream("/proc/self/comm") >> program;
  const auto may_call = [&](const std::string& thread) {
    std::string name;
    std::ifstream(thread + "/comm") >> name;
    // A program's threads are named after its file, which may begin like Roundel's helpers.
    const bool is_helper = name.starts_with("roundel") && name != program;
    return !is_helper && std::ranges::count(discounted_, thread) == 0;
  };
  Caller caller;
  for (const std::filesystem::path thread : list_threads()) {
    if (may_call(thread)) caller.thread_ids.push_back(std::stoi(thread.filename()));
  }
  return caller;
}

}  // namespace roundel
