#include "runtime/negotiation/digest.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "support/catch.h"

namespace roundel::test {
namespace {

/// Every third tensor is uncached, and so carries text.
std::string announcements_of(std::span<const std::uint32_t> tensors) {
  Writer writer;
  for (const std::uint32_t tensor : tensors) {
    const std::string text(tensor, 'x');
    Announcement{tensor % 3 == 0 ? Announcement::kUncached : tensor, tensor, text}.write(writer);
  }
  return writer.bytes();
}

TEST_CASE("A digest counts each announcement once, in the order of first appearance") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<std::uint32_t> order;
    std::map<std::uint32_t, std::pair<int, int>> sender_and_count;
    std::string merged;
    for (int member = 0; member < 5; ++member) {
      std::vector<std::uint32_t> tensors(random() % 8);
      std::iota(tensors.begin(), tensors.end(), random() % 2 * (random() % 4));
      if (random() % 3 == 0) std::ranges::shuffle(tensors, random);
      for (const std::uint32_t tensor : tensors) {
        if (sender_and_count.try_emplace(tensor, member, 0).second) order.push_back(tensor);
        ++sender_and_count[tensor].second;
      }
      const std::string own = announcements_of(tensors);
      Digest digest;
      digest.add(Digest::decode(merged, 5));
      digest.add(std::array{AnnouncementGroup{member, 1, own}});
      merged = digest.encode();
    }
    std::vector<std::uint32_t> found;
    for (auto [sender, members, rest] : Digest::decode(merged, 5)) {
      while (!rest.empty()) {
        found.push_back(Announcement::take(rest).use);
        REQUIRE(sender_and_count.at(found.back()) == std::pair(sender, members));
      }
    }
    REQUIRE(found == order);
  }
}

TEST_CASE("A truncated announcement is an error") {
  const std::string whole = announcements_of(std::array{6U});
  for (std::size_t length = 0; length < whole.size(); ++length) {
    std::string_view part(whole.data(), length);
    CHECK_THROWS_AS(Announcement::take(part), Error);
  }
}

}  // namespace
}  // namespace roundel::test
