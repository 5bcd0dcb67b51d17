// Preloaded into the mpirun of a job on one host, and into none of its ranks. The launchers of Open
// MPI and MPICH listen on all addresses whatever they are told, and check no credential there.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstring>

namespace {

int real_bind(int socket, const void* address, socklen_t length) {
  const auto next = reinterpret_cast<decltype(&bind)>(dlsym(RTLD_NEXT, "bind"));
  return next(socket, static_cast<const sockaddr*>(address), length);
}

/// A socket for both families is reached at 127.0.0.1, and a container may have no ::1.
in6_addr loopback_for(int socket) {
  int is_ipv6_only = 0;
  socklen_t size = sizeof(is_ipv6_only);
  getsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &is_ipv6_only, &size);
  in6_addr address{};
  inet_pton(AF_INET6, is_ipv6_only != 0 ? "::1" : "::ffff:127.0.0.1", &address);
  return address;
}

}  // namespace

/// Binds to the loopback address in place of all addresses.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved.
extern "C" __attribute__((visibility("default"))) int bind(int socket, const sockaddr* address,
                                                           socklen_t length) noexcept {
  if (length >= sizeof(sockaddr_in) && address->sa_family == AF_INET) {
    sockaddr_in own{};
    std::memcpy(&own, address, sizeof(own));
    if (own.sin_addr.s_addr == htonl(INADDR_ANY)) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return real_bind(socket, &own, sizeof(own));
  }
  if (length >= sizeof(sockaddr_in6) && address->sa_family == AF_INET6) {
    sockaddr_in6 own{};
    std::memcpy(&own, address, sizeof(own));
    if (IN6_IS_ADDR_UNSPECIFIED(&own.sin6_addr)) own.sin6_addr = loopback_for(socket);
    return real_bind(socket, &own, sizeof(own));
  }
  return real_bind(socket, address, length);
}
