#pragma once

#include <array>
#include <span>

#include "transports/verbs/devices.h"
#include "transports/verbs/protocol.h"

namespace roundel::verbs {

/// An open RDMA port, and the resources that its connections share: registered memory, one shared
/// receive queue and one completion queue. None of them grows with the number of peers.
class Adapter {
 public:
  /// Outgoing frames are copied into staging buffers, which are freed when the send completes.
  static constexpr int kStagingBuffers = 64;
  static constexpr std::size_t kStagingBytes = 16 << 10;
  static constexpr std::size_t kRegisteredBytes = kWindowBytes + kStagingBuffers * kStagingBytes;
  static constexpr std::uint32_t kLargestInline = 128;
  /// The work request id of every receive. Sends are numbered from 1.
  static constexpr std::uint64_t kReceiveId = 0;

  Adapter(PortChoice choice, const VerbsOptions& options);

  const Port& port() const { return choice_.port; }
  const std::optional<Gid>& gid() const { return choice_.gid; }
  const PathOptions& path() const { return path_; }

  /// Sets `inline_bytes` to the largest payload that can be sent inline.
  Owned<ibv_qp, ibv_destroy_qp> create_queue_pair(int depth, std::size_t& inline_bytes);
  std::span<const char> take_window();
  std::uint32_t window_key() const { return windows_->rkey; }

  Run find_staging(int wanted) const { return find_run(free_staging_, wanted); }
  char* staging_buffer(int index) const {
    return static_cast<char*>(staging_->addr) + index * kStagingBytes;
  }
  std::uint32_t staging_key() const { return staging_->lkey; }

  /// A signalled send reserves a completion queue entry, along with its staging buffers.
  bool can_reserve() const { return reserved_ < kSendCompletions; }
  void reserve(std::uint64_t staging);
  void release(std::uint64_t staging);

  /// Returns a batch of completions, valid until the next call. It is empty if the queue is.
  std::span<const ibv_wc> poll();
  /// Returns a descriptor that becomes readable on the next completion. Call `poll` afterwards.
  int arm();
  /// Handles the device's asynchronous events, and throws on a fatal one. Returns a descriptor that
  /// becomes readable on the next event.
  int read_events();

  /// Throws. The message explains the memlock limit if that may be the cause.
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

  PortChoice choice_;
  PathOptions path_;
  int expected_peers_;
  Context context_;
  Owned<ibv_pd, ibv_dealloc_pd> domain_;
  std::unique_ptr<char, Unmap> memory_;
  Owned<ibv_mr, ibv_dereg_mr> windows_;
  Owned<ibv_mr, ibv_dereg_mr> staging_;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  Owned<ibv_cq, ibv_destroy_cq> completions_;
  Owned<ibv_srq, ibv_destroy_srq> receives_;

  int peers_ = 0;
  std::size_t window_bytes_taken_ = 0;
  std::uint64_t free_staging_ = ~std::uint64_t{0};
  int reserved_ = 0;
  int used_receives_ = 0;
  std::array<ibv_wc, kBatch> batch_{};
};

}  // namespace roundel::verbs
