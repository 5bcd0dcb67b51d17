// Names and values as people type them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace roundel {

std::string lowered(std::string text);
std::string trimmed(std::string_view text);
/// Some editors put one before UTF-8 text.
std::string_view without_byte_order_mark(std::string_view text);
/// The fewest insertions, deletions, replacements and swaps of neighbours between the two.
std::size_t edit_distance(std::string_view first, std::string_view second);

}  // namespace roundel
