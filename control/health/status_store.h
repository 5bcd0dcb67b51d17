#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace roundel {

enum class Topic : std::uint8_t {
  wait_state,  ///< What a rank has been waiting for.
  question,    ///< What somebody has asked of the whole job, through that rank.
  answer,
  stack_request,  ///< The ranks whose stacks that rank wants to see.
  stacks,
};
inline constexpr int kTopics = 5;

/// Where each rank pins up notes for all others, one on each topic. They travel beside the data
/// and need no help from the program, so they get through while a job is stuck. It is for rare
/// news: every note reaches every rank. Any thread may use it.
class StatusStore {
 public:
  static constexpr std::size_t kLongestNote = (64 << 10) - 64;

  StatusStore() = default;
  StatusStore(const StatusStore&) = delete;
  StatusStore& operator=(const StatusStore&) = delete;
  virtual ~StatusStore() = default;

  /// Replaces this rank's note on the topic. One that is too long is cut short.
  virtual void post(Topic topic, std::string_view note) = 0;
  /// The latest to have arrived from a rank, which may be this one. Empty if there is none.
  virtual std::string read(Topic topic, int rank) const = 0;
  /// Rises with every note that arrives on the topic.
  virtual std::uint64_t edition(Topic topic) const = 0;
};

}  // namespace roundel
