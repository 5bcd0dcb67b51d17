#include "transports/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

struct Address {
  explicit Address(const std::string& path) {
    const std::size_t copied = path.copy(&storage.sun_path[1], sizeof storage.sun_path - 1);
    length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_un storage{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t length;
};

/// One byte with room for a descriptor beside it.
struct Envelope {
  Envelope() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

Descriptor new_socket(int type = SOCK_STREAM) {
  return Descriptor(check_system(socket(AF_UNIX, type | kSocketFlags, 0), "open a socket"));
}

bool wait_for(const Descriptor& socket, short event, const Patience& patience) {
  pollfd watched{socket.get(), event, 0};
  while (poll(&watched, 1, kLongestSleep.count()) <= 0) {
    if (patience.exhausted()) return false;
  }
  return true;
}

bool is_own_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Descriptor listen_locally(const std::string& name) {
  Descriptor listener = new_socket();
  const Address address("roundel." + name);
  check_system(bind(listener.get(), address.get(), address.length), "bind the job's local socket");
  check_system(listen(listener.get(), SOMAXCONN), "listen on the job's local socket");
  return listener;
}

Descriptor accept_locally(const Descriptor& listener) {
  const int fd = accept4(listener.get(), nullptr, nullptr, kSocketFlags);
  if (fd < 0 && errno == EAGAIN) return Descriptor();
  Descriptor socket(check_system(fd, "accept a rank's connection"));
  return is_own_user(socket) ? std::move(socket) : Descriptor();
}

Descriptor connect_locally(const std::string& name, const Patience& patience) {
  const Address address("roundel." + name);
  while (!patience.exhausted()) {
    Descriptor socket = new_socket();
    if (connect(socket.get(), address.get(), address.length) == 0 && is_own_user(socket)) {
      return socket;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return Descriptor();
}

Descriptor connect_for_packets(const std::string& path) {
  const Address address(path);
  Descriptor socket = new_socket(SOCK_SEQPACKET);
  const bool is_up = connect(socket.get(), address.get(), address.length) == 0;
  return is_up && is_own_user(socket) ? std::move(socket) : Descriptor();
}

std::optional<std::string> receive_packet(const Descriptor& socket, std::size_t longest,
                                          const Patience& patience) {
  std::string packet;
  if (!wait_for(socket, POLLIN, patience) || !receive_more(socket, packet, longest))
    return std::nullopt;
  return packet;
}

bool receive_more(const Descriptor& socket, std::string& bytes, std::size_t size) {
  const std::size_t filled = bytes.size();
  bytes.resize(size);
  const ssize_t received = recv(socket.get(), &bytes[filled], size - filled, 0);
  const bool is_open = received > 0 || (received < 0 && errno == EAGAIN);
  bytes.resize(filled + std::max<ssize_t>(received, 0));
  return is_open;
}

bool send_bytes(const Descriptor& socket, std::string_view bytes, const Patience& patience) {
  while (!bytes.empty()) {
    if (!wait_for(socket, POLLOUT, patience)) return false;
    const ssize_t sent = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0) return false;
    bytes.remove_prefix(sent);
  }
  return true;
}

std::optional<std::string> receive_bytes(const Descriptor& socket, std::size_t size,
                                         const Patience& patience) {
  std::string bytes(size, '\0');
  for (std::size_t filled = 0; filled < size;) {
    if (!wait_for(socket, POLLIN, patience)) return std::nullopt;
    const ssize_t received = recv(socket.get(), &bytes[filled], size - filled, 0);
    if (received <= 0) return std::nullopt;
    filled += received;
  }
  return bytes;
}

std::optional<std::string> receive_frame(const Descriptor& socket, std::size_t longest,
                                         const Patience& patience) {
  const std::optional<std::string> prefix = receive_bytes(socket, sizeof(std::uint32_t), patience);
  if (!prefix) return std::nullopt;
  const auto length = Reader(*prefix).get<std::uint32_t>();
  return length <= longest ? receive_bytes(socket, length, patience) : std::nullopt;
}

bool send_descriptor(const Descriptor& socket, const Descriptor& sent) {
  Envelope envelope;
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int fd = sent.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) == 1;
}

Descriptor receive_descriptor(const Descriptor& socket, const Patience& patience) {
  Envelope envelope;
  int fd = -1;
  if (wait_for(socket, POLLIN, patience) &&
      recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC) == 1) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    if (rights != nullptr) std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  }
  return Descriptor(fd);
}

}  // namespace roundel
