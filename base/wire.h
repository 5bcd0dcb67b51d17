// Serialization of messages between ranks: plain values in host byte order, and length-prefixed
// strings.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "roundel/error.h"

namespace roundel {

class Writer {
 public:
  template <class T>
    requires std::is_trivially_copyable_v<T>
  Writer& put(const T& value) {
    std::memcpy(extend(sizeof value), &value, sizeof value);
    return *this;
  }
  Writer& put_text(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    text.copy(extend(text.size()), text.size());
    return *this;
  }

  std::string_view view() const { return {buffer_.data(), size_}; }
  std::string bytes() const { return std::string(view()); }
  void clear() { size_ = 0; }

 private:
  // Avoids std::string::append, which would make a library call for every few bytes.
  char* extend(std::size_t count) {
    size_ += count;
    if (size_ > buffer_.size()) buffer_.resize(2 * size_);
    return buffer_.data() + size_ - count;
  }

  std::string buffer_;
  std::size_t size_ = 0;
};

/// Reads what a `Writer` wrote. It throws instead of reading past the end, whatever the bytes are.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T get() {
    if constexpr (std::is_same_v<T, bool>) return get<std::uint8_t>() != 0;
    T value;
    std::memcpy(static_cast<void*>(&value), take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view get_text() { return take(get<std::uint32_t>()); }
  bool done() const { return rest_.empty(); }

 private:
  std::string_view take(std::size_t size) {
    if (size > rest_.size()) throw Error(ErrorCode::system, "a peer's message is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace roundel
