// String helpers for names and values that users type.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace roundel {

std::string lowered(std::string text);
std::string trimmed(std::string_view text);
/// Some editors put a byte order mark at the start of a UTF-8 file.
std::string_view without_byte_order_mark(std::string_view text);
/// Counts insertions, deletions, substitutions and swaps of adjacent characters.
std::size_t edit_distance(std::string_view first, std::string_view second);

}  // namespace roundel
