#pragma once

#include <array>
#include <span>

#include "transports/verbs/devices.h"
#include "transports/verbs/protocol.h"

namespace roundel::verbs {

/// An open port, and all that its connections share: registered memory, one receive queue and one
/// completion queue. None of it grows with the number of peers.
class Adapter {
 public:
  /// Frames are copied into *stages*, which are free again once the peer's adapter has the bytes.
  static constexpr int kStages = 64;
  static constexpr std::size_t kStageBytes = 16 << 10;
  static constexpr std::size_t kRegisteredBytes = kWindowBytes + kStages * kStageBytes;
  static constexpr std::uint32_t kLargestInline = 128;
  /// Sends are numbered from 1.
  static constexpr std::uint64_t kReceiveId = 0;

  Adapter(Choice choice, const VerbsOptions& options);

  const Port& port() const { return choice_.port; }
  const std::optional<Gid>& gid() const { return choice_.gid; }
  const PathOptions& path() const { return path_; }

  /// Sets `inline_bytes` to how much a send can carry in the request itself.
  Owned<ibv_qp, ibv_destroy_qp> create_queue_pair(int depth, std::size_t& inline_bytes);
  std::span<const char> take_window();
  std::uint32_t window_key() const { return windows_->rkey; }

  Run find_stages(int wanted) const { return find_run(free_stages_, wanted); }
  char* stage(int index) const { return static_cast<char*>(stages_->addr) + index * kStageBytes; }
  std::uint32_t stage_key() const { return stages_->lkey; }

  /// A send that asks for a completion reserves a place for it, along with its stages.
  bool can_reserve() const { return reserved_ < kSendCompletions; }
  void reserve(std::uint64_t stages);
  void release(std::uint64_t stages);

  /// Some completions, valid until the next call. None if the queue is empty.
  std::span<const ibv_wc> poll();
  /// Returns a descriptor that the next completion makes readable. Poll afterwards.
  int arm();
  /// Takes in what has happened to the device and the port, and throws if they cannot go on.
  /// Returns a descriptor that the next such event makes readable.
  int read_events();

  /// Adds the fix, if a lack of locked memory may be the cause.
  [[noreturn]] void fail_to(std::string_view action, int error) const;

 private:
  static constexpr int kReceives = 1023;
  static constexpr int kSendCompletions = 1024;
  static constexpr int kBatch = 32;

  struct Unmap {
    void operator()(char* memory) const;
  };

  template <class Object>
  Object* check(Object* object, std::string_view action) const {
    if (object == nullptr) fail_to(action, errno);
    return object;
  }
  void register_memory();
  void create_queues();
  void post_receives(int count);
  void refresh_address();

  Choice choice_;
  PathOptions path_;
  int expected_peers_;
  Context context_;
  Owned<ibv_pd, ibv_dealloc_pd> domain_;
  std::unique_ptr<char, Unmap> memory_;
  Owned<ibv_mr, ibv_dereg_mr> windows_;
  Owned<ibv_mr, ibv_dereg_mr> stages_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  Owned<ibv_srq, ibv_destroy_srq> receives_;

  int peers_ = 0;
  std::size_t window_bytes_taken_ = 0;
  std::uint64_t free_stages_ = ~std::uint64_t{0};
  int reserved_ = 0;
  int used_receives_ = 0;
  std::array<ibv_wc, kBatch> batch_{};
};

}  // namespace roundel::verbs
