#pragma once

#include <atomic>
#include <map>
#include <random>

#include "support/exercise.h"

namespace roundel::test {

/// A random test program. All ranks generate the same one from a seed, and each submits its
/// operations in a different order.
class RandomProgram {
 public:
  /// `threads` is kept at the number of this rank's threads that could call the runtime.
  RandomProgram(Runtime& runtime, int seed, std::atomic<int>& threads);

  /// Changes the process sets, runs ten operations on two threads, and may join. It throws unless
  /// all results are right.
  void run_phase();
  /// Ten operations, of which exactly those that need the rank that has left must fail.
  void run_without(int leaver);
  /// Submits operations that can never match: the members of some set wait on different names, or
  /// each waits to receive from another. The other ranks wait for those members.
  void run_into_deadlock();

 private:
  int draw(std::size_t choices) { return static_cast<int>(shared_() % choices); }
  bool includes_me(const std::vector<int>& ranks) const;
  std::vector<int> some_ranks();
  void toggle_set(const std::vector<int>& ranks);
  Exercise draw_exercise(int index, const std::vector<int>& joined);

  Runtime& runtime_;
  std::atomic<int>& threads_;
  std::mt19937 shared_;
  std::mt19937 own_;
  std::map<int, std::vector<int>> sets_;
};

}  // namespace roundel::test
