#include "transports/local_group.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/wire.h"
#include "transports/local_socket.h"

namespace roundel {
namespace {

constexpr std::uint32_t kLongestMessage = 64 << 20;
/// A member greets as soon as it has connected, so a stranger cannot hold up the queue for long.
constexpr Seconds kGreetingTime{2};

bool same_in_constant_time(std::string_view a, std::string_view b) {
  int difference = 0;
  for (std::size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace

LocalGroup::LocalGroup(const std::string& name, const std::string& secret, int rank, int size,
                       Patience patience)
    : rank_(rank), patience_(std::move(patience)), sockets_(size) {
  if (size == 1) return;
  if (rank == 0) {
    admit_members(name, secret);
    return;
  }
  sockets_[0] = connect_locally(name, patience_);
  const std::string greeting = secret + Writer().put(rank).put(size).bytes();
  if (!sockets_[0] || !send_bytes(sockets_[0], greeting, patience_)) give_up_on(0);
}

void LocalGroup::admit_members(const std::string& name, const std::string& secret) {
  const Descriptor listener = listen_locally(name);
  std::vector<int> missing;
  for (int member = 1; member < size(); ++member) missing.push_back(member);
  while (!missing.empty()) {
    Descriptor socket = accept_locally(listener, patience_);
    if (!socket) {
      fail(ErrorCode::peer_lost, "rank {} did not start within ROUNDEL_START_TIMEOUT",
           fmt::join(missing, ", "));
    }
    const auto greeting = receive_bytes(socket, secret.size() + (2 * sizeof(int)),
                                        {after(kGreetingTime), patience_.check_interrupt});
    if (!greeting || !same_in_constant_time(secret, *greeting)) continue;
    Reader reader(std::string_view(*greeting).substr(secret.size()));
    const int member = reader.get<int>();
    if (const int claimed = reader.get<int>(); claimed != size()) {
      reject("ROUNDEL_SIZE is {} on rank 0, but {} on rank {}", size(), claimed, member);
    }
    if (std::erase(missing, member) == 0) reject("two processes have ROUNDEL_RANK={}", member);
    sockets_[member] = std::move(socket);
  }
}

std::vector<std::string> LocalGroup::allgather(const std::string& message) {
  Writer all;
  if (rank_ == 0) {
    all.put_text(message);
    for (int member = 1; member < size(); ++member) all.put_text(receive(member));
    for (int member = 1; member < size(); ++member) send(member, all.bytes());
  } else {
    send(0, message);
  }
  const std::string joined = rank_ == 0 ? all.bytes() : receive(0);
  std::vector<std::string> messages;
  for (Reader reader(joined); !reader.done();) messages.emplace_back(reader.get_text());
  return messages;
}

std::unique_ptr<Link> LocalGroup::open_link() {
  reject("ROUNDEL_TRANSPORT is mpi, but this job was started without MPI");
}

Descriptor LocalGroup::share(Descriptor descriptor) {
  if (rank_ != 0) {
    descriptor = receive_descriptor(sockets_[0], patience_);
    if (!descriptor) give_up_on(0);
    return descriptor;
  }
  for (int member = 1; member < size(); ++member) {
    if (!send_descriptor(sockets_[member], descriptor)) give_up_on(member);
  }
  return descriptor;
}

void LocalGroup::send(int member, const std::string& message) {
  if (!send_bytes(sockets_[member], Writer().put_text(message).bytes(), patience_)) {
    give_up_on(member);
  }
}

std::string LocalGroup::receive(int member) {
  if (const auto prefix = receive_bytes(sockets_[member], sizeof(std::uint32_t), patience_)) {
    const auto length = Reader(*prefix).get<std::uint32_t>();
    if (length > kLongestMessage) fail(ErrorCode::system, "a start-up message is too long");
    if (auto message = receive_bytes(sockets_[member], length, patience_)) return *message;
  }
  give_up_on(member);
}

void LocalGroup::give_up_on(int member) const {
  if (Clock::now() >= patience_.deadline) {
    fail(ErrorCode::peer_lost, "local rank {} did not answer within ROUNDEL_START_TIMEOUT", member);
  }
  fail(ErrorCode::peer_lost,
       "local rank {} hung up during start-up: it failed, or it has another ROUNDEL_SECRET",
       member);
}

}  // namespace roundel
