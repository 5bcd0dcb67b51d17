#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace roundel {

enum class Topic : std::uint8_t {
  wait_state,  ///< What a rank has been waiting for.
  question,    ///< A request to all ranks, such as `roundel status`, made through that rank.
  answer,
  stack_request,  ///< The ranks whose stacks that rank wants to see.
  stacks,
  closed_sets,  ///< The process sets that a rank has closed, and other members may still use.
};
inline constexpr int kTopics = 6;

/// A replicated store with one entry per rank and topic. Entries travel outside the data path and
/// need no call from the program, so they arrive even while a job hangs. Every update reaches every
/// rank, so updates should be rare. Thread-safe.
class StatusStore {
 public:
  static constexpr std::size_t kMaxEntryBytes = (64 << 10) - 64;

  StatusStore() = default;
  StatusStore(const StatusStore&) = delete;
  StatusStore& operator=(const StatusStore&) = delete;
  virtual ~StatusStore() = default;

  /// Replaces this rank's entry for the topic. It is truncated to `kMaxEntryBytes`.
  virtual void post(Topic topic, std::string_view entry) = 0;
  /// The latest entry from `rank`, which may be this rank. Empty if there is none.
  virtual std::string read(Topic topic, int rank) const = 0;
  /// Increases whenever an entry for the topic arrives.
  virtual std::uint64_t update_count(Topic topic) const = 0;
};

}  // namespace roundel
