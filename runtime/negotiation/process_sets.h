#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/progress/engine.h"

namespace roundel {

/// The job's process sets, and this rank's team in each that it belongs to. It is thread-safe.
class ProcessSets {
 public:
  ProcessSets(const Context& context, Engine& engine);

  /// Rejects an unknown set, or one that this rank is not in.
  std::shared_ptr<Controller> controller(int id);
  /// The team for messages from one rank to another, made on first use.
  std::shared_ptr<Controller> pair(int sender, int receiver);
  /// This rank's teams, the world's first. It leaves out pairs unless asked.
  std::vector<std::shared_ptr<Controller>> own_controllers(bool with_pairs = false);

  /// Returns the ranks in order, or rejects them.
  std::vector<int> check_new(std::vector<int> ranks);
  /// Rejects an unknown set, and the world.
  std::vector<int> check_removable(int id);
  /// All ranks make these two calls in the same order, so they agree on the ids.
  int add(std::vector<int> ranks);
  /// Returns this rank's team in the set, or null.
  std::shared_ptr<Controller> remove(int id);
  /// Adds a set that only its members know of.
  int open(int number, std::vector<int> ranks);

 private:
  struct Set {
    std::vector<int> ranks;
    std::shared_ptr<Controller> controller;
  };

  const Set& find(int id) const;
  std::shared_ptr<Controller> start_controller(ChannelKey key);

  const Context& context_;
  Engine& engine_;
  std::mutex mutex_;
  std::map<int, Set> sets_;
  std::map<std::pair<int, int>, std::shared_ptr<Controller>> pairs_;
  int next_id_ = kWorld;
};

}  // namespace roundel
