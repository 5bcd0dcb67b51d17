#pragma once

#include <string>
#include <vector>

#include "roundel/runtime.h"

namespace roundel {

/// Describes the callers of a program that does not do so itself. Every thread of the process
/// might be one but Roundel's own, and those that libraries start for it.
class ThreadCensus {
 public:
  /// Before Roundel starts.
  ThreadCensus();
  /// After it has.
  void discount_new_threads();
  Caller operator()() const;

 private:
  bool was_alone_;
  std::vector<std::string> discounted_;
};

}  // namespace roundel
