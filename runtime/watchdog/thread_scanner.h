#pragma once

#include <string>
#include <vector>

#include "roundel/runtime.h"

namespace roundel {

/// The default for `Config::describe_caller`. It lists the threads that might call the runtime: all
/// threads of the process, except Roundel's own and those that libraries start for Roundel.
class ThreadScanner {
 public:
  /// Construct it before Roundel starts.
  ThreadScanner();
  /// Call it after Roundel has started.
  void exclude_new_threads();
  Caller operator()() const;

 private:
  bool was_alone_;
  std::vector<std::string> excluded_;
};

}  // namespace roundel
