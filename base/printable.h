#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace roundel {

/// Escapes control characters, as in "\x1b", so that a tensor's name or a peer's message cannot
/// control the terminal. Newlines and tabs are kept unless `one_line` is set.
inline std::string printable(std::string_view text, bool one_line = false) {
  std::string shown;
  shown.reserve(text.size());
  for (std::size_t index = 0; index < text.size(); ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    const auto next = static_cast<unsigned char>(index + 1 < text.size() ? text[index + 1] : 0);
    const bool is_layout = !one_line && (byte == '\n' || byte == '\t');
    if ((byte < 0x20 && !is_layout) || byte == 0x7f) {
      shown += fmt::format("\\x{:02x}", byte);
    } else if (byte == 0xc2 && next >= 0x80 && next < 0xa0) {  // U+0080 to U+009F in UTF-8
      shown += fmt::format("\\x{:02x}", next);
      ++index;
    } else {
      shown += text[index];
    }
  }
  return shown;
}

}  // namespace roundel
