// Escapes strings for the JSON of dumps and timelines.
#pragma once

#include <string>
#include <string_view>

namespace roundel {

/// A JSON string, with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(std::string_view text);

}  // namespace roundel
