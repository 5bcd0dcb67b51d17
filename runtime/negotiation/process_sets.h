#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/progress/engine.h"

namespace roundel {

/// The job's process sets, with a controller for each set that this rank belongs to. It is
/// thread-safe.
class ProcessSets {
 public:
  ProcessSets(const Context& context, Engine& engine);

  /// Rejects an unknown set, or one that this rank is not in.
  std::shared_ptr<Controller> controller(int id);
  /// The controller for send and receive from one rank to another, created on first use.
  std::shared_ptr<Controller> pair(int sender, int receiver);
  /// This rank's controllers, starting with that of the global set.
  std::vector<std::shared_ptr<Controller>> own_controllers(bool with_pairs = false);

  /// Validates the ranks of a new set, and returns them sorted.
  std::vector<int> check_new(std::vector<int> ranks);
  /// Returns the set's ranks. Rejects an unknown set, and the global one.
  std::vector<int> check_removable(int id);
  /// All ranks call `add` and `remove` in the same order, so they agree on the ids.
  int add(std::vector<int> ranks);
  /// Returns the set's controller, or null if this rank is not a member.
  std::shared_ptr<Controller> remove(int id);
  /// Adds a set that only its members know of.
  int open(std::int64_t number, std::vector<int> ranks);
  /// Removes such a set, and returns its controller. Rejects any other set.
  std::shared_ptr<Controller> remove_opened(int id);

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
