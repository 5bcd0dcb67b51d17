#pragma once

#include <netinet/in.h>

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string>

namespace roundel {

/// An IPv6 address, or an IPv4 address in IPv4-mapped form.
struct IpAddress {
  static std::optional<IpAddress> parse(const std::string& text);
  /// Returns nothing unless the family is AF_INET or AF_INET6.
  static std::optional<IpAddress> from(const sockaddr* address);
  static IpAddress loopback();

  bool is_v4() const;
  bool is_loopback() const;
  bool is_link_local() const;
  /// Whether the first `prefix` bits are equal. For IPv4 they are counted within its 32 bits.
  bool shares_prefix(const IpAddress& other, int prefix) const;
  std::string text() const;

  auto operator<=>(const IpAddress&) const = default;

  std::array<std::uint8_t, 16> bytes{};
};

}  // namespace roundel
