#include "base/net/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

#include "base/errors.h"
#include "base/net/socket_io.h"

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

/// A one-byte message with room for an SCM_RIGHTS descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

Socket new_socket(int type) {
  return Socket::adopt([type] { return socket(AF_UNIX, type | kSocketFlags, 0); });
}

Socket connect_once(const std::string& path, int type) {
  const Address address(path);
  Socket socket = new_socket(type);
  const bool is_up = connect(socket.get(), address.get(), address.length) == 0;
  return is_up && socket.has_own_user_as_peer() ? std::move(socket) : Socket();
}

}  // namespace

Socket listen_locally(const std::string& name) {
  Socket listener = new_socket(SOCK_STREAM);
  const Address address("roundel." + name);
  check_system(bind(listener.get(), address.get(), address.length), "bind the job's local socket");
  check_system(listen(listener.get(), SOMAXCONN), "listen on the job's local socket");
  return listener;
}

Socket connect_locally(const std::string& name) {
  return connect_once("roundel." + name, SOCK_STREAM);
}

Socket connect_seqpacket(const std::string& path) { return connect_once(path, SOCK_SEQPACKET); }

bool send_descriptor(const Descriptor& socket, const Descriptor& sent) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int fd = sent.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) == 1;
}

Descriptor receive_descriptor(const Descriptor& socket, const Deadline& deadline) {
  DescriptorMessage message;
  int fd = -1;
  if (wait_for_socket(socket, POLLIN, deadline) &&
      recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) == 1) {
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    if (rights != nullptr) std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  }
  return Descriptor(fd);
}

}  // namespace roundel
