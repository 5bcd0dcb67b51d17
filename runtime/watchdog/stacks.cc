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
Writer new_entry() { return Writer().put(Clock::now()); }

Reader skip_time(std::string_view encoded) {
  Reader reader(encoded);
  reader.get<Clock::time_point>();
  return reader;
}

}  // namespace

StackRequest::StackRequest(StatusStore& status_store, std::span<const int> ranks)
    : status_store_(status_store), deadline_(after(kTimeToAnswer)) {
  Writer request = new_entry();
  for (const int rank : ranks.first(std::min(ranks.size(), kMostRanksAsked))) {
    old_entries_[rank] = status_store.read(Topic::stacks, rank);
    request.put(rank);
  }
  if (!ranks.empty()) status_store.post(Topic::stack_request, request.view());
}

bool StackRequest::is_over() const {
  const auto has_answered = [this](const auto& asked) {
    return status_store_.read(Topic::stacks, asked.first) != asked.second;
  };
  return Clock::now() >= deadline_ || std::ranges::all_of(old_entries_, has_answered);
}

std::string StackRequest::describe(const Topology& topology) const {
  std::string text;
  for (const auto& [rank, old_entry] : old_entries_) {
    const std::string encoded = status_store_.read(Topic::stacks, rank);
    if (encoded == old_entry || encoded.empty()) continue;
    const std::string stacks(skip_time(encoded).get_text());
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
  const std::uint64_t version = status_store_.update_count(Topic::stack_request);
  if (std::exchange(version_, version) == version) return;
  bool is_asked = false;
  for (int requester = 0; requester < std::ssize(requests_); ++requester) {
    std::string request = status_store_.read(Topic::stack_request, requester);
    if (request.empty() || request == requests_[requester]) continue;
    for (Reader ranks = skip_time(request); !ranks.done();) is_asked |= ranks.get<int>() == rank_;
    requests_[requester] = std::move(request);
  }
  if (is_asked) status_store_.post(Topic::stacks, new_entry().put_text(own_stacks()).view());
}

std::string StackResponder::own_stacks() const {
  const std::string stacks = describe_ ? describe_() : "";
  return stacks.size() <= kLongestStacks ? stacks
                                         : stacks.substr(0, stacks.rfind('\n', kLongestStacks));
}

}  // namespace roundel
