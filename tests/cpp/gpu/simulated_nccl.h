// Simulates NCCL's collectives among the threads of one process.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "collectives/cuda/gpu_api.h"

namespace roundel::test {

/// What the ranks of one NCCL communicator share. As in NCCL, a call blocks its stream until the
/// other ranks have reached theirs, so launches in different orders deadlock.
class SimulatedNccl {
 public:
  explicit SimulatedNccl(int size) : size_(size), next_call_(size) {}

  void join() { ++joined_; }
  bool is_complete() const { return joined_ == size_; }
  /// Runs on a stream. Returns early once `aborted` is set.
  void run(int rank, const std::vector<NcclCall>& calls, const std::atomic<bool>& aborted);

 private:
  struct Message {
    NcclCall call;
    std::vector<std::byte> bytes;
  };
  /// The number of a collective or message, its sender, and its receiver.
  using Key = std::tuple<std::int64_t, int, int>;

  void post(const Key& key, const NcclCall& call, std::int64_t first, std::int64_t count);
  std::vector<Message> collect(const std::vector<Key>& keys, const std::atomic<bool>& aborted);
  void run_collective(int rank, const NcclCall& call, const std::atomic<bool>& aborted);

  int size_;
  std::atomic<int> joined_ = 0;
  std::vector<std::int64_t> next_call_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Key, Message> messages_;
};

}  // namespace roundel::test
