#include "base/net/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>

namespace roundel {
namespace {

constexpr std::array<std::uint8_t, 12> kMappedPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr std::size_t kV4Start = kMappedPrefix.size();

IpAddress mapped(in_addr v4) {
  IpAddress address;
  std::ranges::copy(kMappedPrefix, address.bytes.begin());
  std::memcpy(&address.bytes[kV4Start], &v4, sizeof v4);
  return address;
}

}  // namespace

std::optional<IpAddress> IpAddress::parse(const std::string& text) {
  if (in_addr v4{}; inet_pton(AF_INET, text.c_str(), &v4) == 1) return mapped(v4);
  if (IpAddress v6; inet_pton(AF_INET6, text.c_str(), v6.bytes.data()) == 1) return v6;
  return std::nullopt;
}

std::optional<IpAddress> IpAddress::from(const sockaddr* address) {
  if (address == nullptr) return std::nullopt;
  if (address->sa_family == AF_INET) {
    return mapped(reinterpret_cast<const sockaddr_in*>(address)->sin_addr);
  }
  if (address->sa_family != AF_INET6) return std::nullopt;
  IpAddress v6;
  std::memcpy(v6.bytes.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr,
              v6.bytes.size());
  return v6;
}

IpAddress IpAddress::loopback() { return mapped({htonl(INADDR_LOOPBACK)}); }

bool IpAddress::is_v4() const {
  return std::equal(kMappedPrefix.begin(), kMappedPrefix.end(), bytes.begin());
}

bool IpAddress::is_loopback() const {
  return is_v4() ? shares_prefix(loopback(), 8) : *this == parse("::1");
}

bool IpAddress::is_link_local() const {
  if (is_v4()) return bytes[kV4Start] == 169 && bytes[kV4Start + 1] == 254;
  return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
}

bool IpAddress::shares_prefix(const IpAddress& other, int prefix) const {
  if (is_v4() != other.is_v4()) return false;
  int bits = prefix + (is_v4() ? 96 : 0);
  for (std::size_t i = 0; i < bytes.size() && bits > 0; ++i, bits -= 8) {
    if ((bytes[i] ^ other.bytes[i]) >> std::max(0, 8 - bits) != 0) return false;
  }
  return true;
}

std::string IpAddress::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes[is_v4() ? kV4Start : 0], text.data(),
                   text.size());
}

}  // namespace roundel
