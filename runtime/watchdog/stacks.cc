#include "runtime/watchdog/stacks.h"

#include <sstream>

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {
namespace {

constexpr std::size_t kMostRanksAsked = 3;
constexpr std::size_t kLongestStacks = 4000;
constexpr Seconds kTimeToAnswer{2};

/// Requests and answers begin with the time, so that each differs from the one before.
Writer new_note() { return Writer().put(Clock::now()); }

Reader skip_time(std::string_view note) {
  Reader reader(note);
  reader.get<Clock::time_point>();
  return reader;
}

}  // namespace

StackRequest::StackRequest(StatusStore& status_store, std::span<const int> ranks)
    : status_store_(status_store), deadline_(after(kTimeToAnswer)) {
  Writer request = new_note();
  for (const int rank : ranks.first(std::min(ranks.size(), kMostRanksAsked))) {
    old_notes_[rank] = status_store.read(Topic::stacks, rank);
    request.put(rank);
  }
  if (!ranks.empty()) status_store.post(Topic::stack_request, request.view());
}

bool StackRequest::is_over() const {
  const auto has_answered = [this](const auto& asked) {
    return status_store_.read(Topic::stacks, asked.first) != asked.second;
  };
  return Clock::now() >= deadline_ || std::ranges::all_of(old_notes_, has_answered);
}

std::string StackRequest::describe(const Topology& topology) const {
  std::string text;
  for (const auto& [rank, old_note] : old_notes_) {
    const std::string note = status_store_.read(Topic::stacks, rank);
    if (note == old_note || note.empty()) continue;
    const std::string stacks(skip_time(note).get_text());
    if (stacks.empty()) continue;
    text += fmt::format("\n  {} is here:", topology.describe(rank));
    std::istringstream lines(stacks);
    for (std::string line; std::getline(lines, line);) text += "\n    " + line;
  }
  return text;
}

StackResponder::StackResponder(StatusStore& status_store, const Topology& topology,
                               std::function<std::string()> describe)
    : status_store_(status_store),
      rank_(topology.rank),
      describe_(std::move(describe)),
      requests_(topology.size()) {}

void StackResponder::answer_requests() {
  const std::uint64_t edition = status_store_.edition(Topic::stack_request);
  if (std::exchange(edition_, edition) == edition) return;
  bool is_asked = false;
  for (int asker = 0; asker < std::ssize(requests_); ++asker) {
    std::string request = status_store_.read(Topic::stack_request, asker);
    if (request.empty() || request == requests_[asker]) continue;
    for (Reader ranks = skip_time(request); !ranks.done();) is_asked |= ranks.get<int>() == rank_;
    requests_[asker] = std::move(request);
  }
  if (is_asked) status_store_.post(Topic::stacks, new_note().put_text(own_stacks()).view());
}

std::string StackResponder::own_stacks() const {
  const std::string stacks = describe_ ? describe_() : "";
  return stacks.size() <= kLongestStacks ? stacks
                                         : stacks.substr(0, stacks.rfind('\n', kLongestStacks));
}

}  // namespace roundel
