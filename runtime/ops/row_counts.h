// Where members may differ in their rows, they tell each other how many before they plan.
#pragma once

#include <span>
#include <string_view>

#include "base/wire.h"
#include "roundel/request.h"

namespace roundel {

/// How many rows of an operand an alltoall, a scatter's root or a reducescatter deals to a member.
std::int64_t rows_dealt(const Request& request, std::size_t operand, int member, int members);

/// Writes what `rank` has to tell, which is nothing if it sends nothing.
void write_row_counts(const Request& request, int rank, int members, Writer& out);

/// Reads what all members have written.
class RowCounts {
 public:
  /// `root` is a member, and not a rank.
  RowCounts(Collective collective, int root, std::span<const std::string_view> by_member)
      : collective_(collective), root_(root), by_member_(by_member) {}

  std::int64_t sent(std::size_t operand, int from, int to) const;

 private:
  Collective collective_;
  int root_;
  std::span<const std::string_view> by_member_;
};

}  // namespace roundel
