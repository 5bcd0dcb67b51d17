#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <string_view>

#include "base/failure.h"
#include "base/wire.h"
#include "control/topology/channel_key.h"

namespace roundel {

/// The number of negotiation rounds that a rank has completed in each of its controllers.
class SequenceNumbers {
 public:
  std::uint64_t& operator[](const ChannelKey& controller) { return rounds_[id_of(controller)]; }
  void erase(const ChannelKey& controller) { rounds_.erase(id_of(controller)); }
  std::uint64_t rounds_in(const ChannelKey& controller) const {
    const auto found = rounds_.find(id_of(controller));
    return found != rounds_.end() ? found->second : 0;
  }

  void write(Writer& writer) const {
    for (const auto& [id, rounds] : rounds_) writer.put(id.first).put(id.second).put(rounds);
  }
  void read(Reader& reader) {
    while (!reader.done()) {
      const Id id{reader.get<int>(), reader.get<int>()};
      rounds_[id] = reader.get<std::uint64_t>();
    }
  }

 private:
  using Id = std::pair<int, int>;

  /// Only channels between pairs share a tag, and one rank's pairs differ in the other member.
  static Id id_of(const ChannelKey& controller) {
    constexpr int kUses = std::numeric_limits<int>::max() / ChannelKey::kTagLimit;
    const int use = static_cast<int>(controller.reuses % kUses);
    return {(use * ChannelKey::kTagLimit) + controller.tag,
            controller.members.front() + controller.members.back()};
  }

  std::map<Id, std::uint64_t> rounds_;
};

/// Announces that a rank has left the job. It can arrive before that rank's last data, so it
/// includes the rounds that the rank completed.
struct ExitNotice {
  std::string encode() const {
    Writer writer;
    writer.put(rank);
    write_failure(writer, cause);
    rounds.write(writer);
    return writer.bytes();
  }
  static ExitNotice decode(std::string_view bytes) {
    Reader reader(bytes);
    ExitNotice notice{reader.get<int>(), read_failure(reader)};
    notice.rounds.read(reader);
    return notice;
  }

  /// A clean exit fails only the operations that need the rank. Any other ends the job.
  bool is_clean() const { return cause.kind == Failure::Kind::exited && cause.rank == rank; }

  int rank = 0;
  /// A rank that exits because of another's failure forwards that failure, so that all ranks report
  /// the root cause.
  Failure cause{};
  SequenceNumbers rounds{};
};

}  // namespace roundel
