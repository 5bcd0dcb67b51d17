#include "runtime/negotiation/process_sets.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"

namespace roundel {
namespace {

constexpr int kFirstOpenedId = ChannelKey::set_id_of(OpenedSets::kFirstTag);

void sort_and_check(std::vector<int>& ranks, int size) {
  std::sort(ranks.begin(), ranks.end());
  if (ranks.empty()) reject("a process set needs at least one rank");
  if (ranks.front() < 0 || ranks.back() >= size) {
    reject("rank {} is not among the job's {} ranks",
           ranks.front() < 0 ? ranks.front() : ranks.back(), size);
  }
  if (const auto twice = std::adjacent_find(ranks.begin(), ranks.end()); twice != ranks.end()) {
    reject("rank {} is listed twice in the process set", *twice);
  }
}

}  // namespace

ProcessSets::ProcessSets(const Context& context, Engine& engine)
    : context_(context), engine_(engine) {
  add(context.transport.topology().everyone());
}

const ProcessSets::Set& ProcessSets::find(int id) const {
  const auto found = sets_.find(id);
  if (found == sets_.end())
    reject("there is no process set {}; it was never added, or has been removed", id);
  return found->second;
}

std::shared_ptr<Controller> ProcessSets::start_controller(ChannelKey key) {
  auto controller = std::make_shared<Controller>(context_, std::move(key));
  engine_.adopt(controller);
  return controller;
}

std::shared_ptr<Controller> ProcessSets::controller(int id) {
  const std::scoped_lock lock(mutex_);
  const Set& set = find(id);
  if (!set.controller) {
    reject("rank {} is not in the process set of ranks [{}]", context_.transport.topology().rank,
           fmt::join(set.ranks, ", "));
  }
  return set.controller;
}

std::shared_ptr<Controller> ProcessSets::pair(int sender, int receiver) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Controller>& controller = pairs_[{sender, receiver}];
  if (!controller) {
    controller = start_controller({sender < receiver ? ChannelKey::kPairUp : ChannelKey::kPairDown,
                                   {std::min(sender, receiver), std::max(sender, receiver)}});
  }
  return controller;
}

std::vector<std::shared_ptr<Controller>> ProcessSets::own_controllers(bool with_pairs) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Controller>> controllers;
  for (const auto& [id, set] : sets_) {
    if (set.controller) controllers.push_back(set.controller);
  }
  for (const auto& [ranks, controller] : pairs_) {
    if (with_pairs) controllers.push_back(controller);
  }
  return controllers;
}

std::vector<int> ProcessSets::check_new(std::vector<int> ranks) {
  sort_and_check(ranks, context_.transport.topology().size());
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, set] : sets_) {
    // Sets that differed may end up with the same ranks when an elastic job shrinks.
    if (id < kFirstOpenedId && set.ranks == ranks && context_.settings.generation < 0)
      reject("process set {} already has the ranks [{}]", id, fmt::join(ranks, ", "));
  }
  if (next_id_ == kFirstOpenedId) {
    fail(ErrorCode::unsupported, "a job can add {} process sets in its life", next_id_ - 1);
  }
  return ranks;
}

std::vector<int> ProcessSets::check_removable(int id) {
  if (id == kWorld) reject("the process set of all ranks cannot be removed");
  const std::scoped_lock lock(mutex_);
  return find(id).ranks;
}

int ProcessSets::add(std::vector<int> ranks) {
  const std::scoped_lock lock(mutex_);
  const int id = next_id_++;
  const bool is_member = index_of(ranks, context_.transport.topology().rank) >= 0;
  sets_[id] = {ranks, is_member ? start_controller({ChannelKey::tag_of_set(id), ranks}) : nullptr};
  return id;
}

int ProcessSets::open(std::int64_t number, std::vector<int> ranks) {
  const Topology& topology = context_.transport.topology();
  sort_and_check(ranks, topology.size());
  if (index_of(ranks, topology.rank) < 0)
    reject("rank {} cannot open a set of the ranks [{}]", topology.rank, fmt::join(ranks, ", "));
  if (number < 0) reject("the number of a process set is {}, but cannot be negative", number);
  ChannelKey key = OpenedSets::key_of(number, ranks);
  const int id = ChannelKey::set_id_of(key.tag);
  const std::scoped_lock lock(mutex_);
  if (sets_.contains(id)) reject("a process set with the number {} is open already", number);
  sets_[id] = {std::move(ranks), start_controller(std::move(key))};
  return id;
}

std::shared_ptr<Controller> ProcessSets::remove_opened(int id) {
  const std::scoped_lock lock(mutex_);
  find(id);
  if (id < kFirstOpenedId) reject("process set {} was not opened, so it cannot be closed", id);
  return sets_.extract(id).mapped().controller;
}

std::shared_ptr<Controller> ProcessSets::remove(int id) {
  const std::scoped_lock lock(mutex_);
  return sets_.extract(id).mapped().controller;
}

}  // namespace roundel
