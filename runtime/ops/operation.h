#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/errors.h"
#include "collectives/cuda/device.h"
#include "roundel/request.h"
#include "runtime/diagnostics/trail.h"

namespace roundel {

struct Operation;

/// What a barrier does besides lining the ranks up.
enum class Control : std::uint8_t { none, join, add_set, remove_set, close };

enum class Stage : std::uint8_t {
  pending,
  launched,  ///< On the GPU's stream: a consumer can be ordered behind it.
  succeeded,
  failed,
};

/// An operation's place in the `NameTable`.
struct NameLink {
  std::size_t hash = 0;
  Operation* next = nullptr;
  bool is_linked = false;
};

/// Text that members send with their announcements of a named barrier, at no cost but its bytes.
/// Between hosts, equal notes travel once, so they grow with the job only if its ranks differ.
struct Notes {
  struct Note {
    /// One of the ranks that wrote it.
    int rank;
    std::string text;
  };

  std::string own;
  /// Both are set when the barrier completes, alike on all members.
  std::vector<Note> all{};
  std::vector<int> joined_ranks{};
};

/// A request in flight. Until `stage` moves on, only the thread that advances operations writes it.
struct Operation {
  Operation(Request&& submitted, Control purpose)
      : request(std::move(submitted)), control(purpose) {}

  bool on_gpu() const {
    return !request.operands.empty() && request.operands[0].input.device != kCpu;
  }

  void throw_if_failed() const {
    if (stage == Stage::failed && error) throw deep_copy(*error);
  }

  /// It no longer waits for other ranks.
  void leave_sequence() {
    if (open_in_sequence != nullptr) --*std::exchange(open_in_sequence, nullptr);
  }

  Request request;
  Control control;
  std::int64_t bytes = 0;
  std::atomic<Stage> stage = Stage::pending;
  /// Set early, it is a problem that the other ranks still have to be told of.
  std::optional<Error> error;

  /// By operand, then by member.
  std::vector<std::int64_t> received_splits;
  int last_joined = 0;
  std::unique_ptr<NonFinite> non_finite;
  std::unique_ptr<Notes> notes;
  /// For a reducer's bucket, which is never fused with another: what messages call its operands.
  std::shared_ptr<const std::vector<std::string>> bucket_names;

  /// Both belong to the registry.
  std::shared_ptr<Operation> self;
  NameLink name_link;
  /// Both belong to `UnnamedOrder`.
  bool is_matched_by_order = false;
  std::atomic<int>* open_in_sequence = nullptr;
  /// When the watchdog first saw it waiting, on the watchdog's own clock. 0 until then.
  Seconds noticed{};

  Trail trail;

  Event inputs_ready;
  Event done;
  /// The outputs that the runtime allocated, by operand.
  std::vector<std::shared_ptr<void>> memory;
  /// For such memory on a GPU: the stream that last waited for it, behind which it is freed.
  std::shared_ptr<std::atomic<GpuStream>> consumer;
};

}  // namespace roundel
