#include "transports/mpi/mpi_link.h"

#include "transports/mpi/calls.h"

namespace roundel {
namespace {

/// The link's own tags lie below the ones that it passes on.
constexpr int kClosedTag = 0;
constexpr int kTagOffset = 1;

}  // namespace

MpiLink::MpiLink(MPI_Comm comm) : comm_(comm) { MPI_Comm_size(comm_, &size_); }

void MpiLink::send(int peer, int tag, std::span<const std::byte> bytes,
                   std::shared_ptr<const void> owner) {
  if (mpi_has_ended()) return;
  Send& send = sends_.emplace_back(Send{MPI_REQUEST_NULL, std::move(owner)});
  // A message is at most an outbox, so its size fits MPI's int.
  check_mpi(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer,
                      tag + kTagOffset, comm_, &send.request),
            "MPI_Isend");
}

bool MpiLink::receive(int peer, int tag, std::vector<std::byte>& into) {
  auto receive = receives_.find({peer, tag});
  if (receive == receives_.end()) {
    int found = 0;
    MPI_Message message{};
    MPI_Status status;
    check_mpi(MPI_Improbe(peer, tag + kTagOffset, comm_, &found, &message, &status), "MPI_Improbe");
    if (found == 0) return false;
    int size = 0;
    MPI_Get_count(&status, MPI_BYTE, &size);
    receive = receives_.try_emplace({peer, tag}).first;
    auto& [request, bytes] = receive->second;
    bytes.swap(into);
    bytes.resize(size);
    check_mpi(MPI_Imrecv(bytes.data(), size, MPI_BYTE, &message, &request), "MPI_Imrecv");
  }
  if (!is_complete(receive->second.request)) return false;
  into.swap(receive->second.bytes);
  receives_.erase(receive);
  return true;
}

void MpiLink::progress() {
  for (Send& send : sends_) is_complete(send.request);
  std::erase_if(sends_, [](const Send& send) { return send.request == MPI_REQUEST_NULL; });
}

void MpiLink::close() {
  for (int peer = 0; peer < size_; ++peer) send(peer, kClosedTag - kTagOffset, {}, nullptr);
}

bool MpiLink::drain() {
  std::vector<std::byte> discarded;
  while (true) {
    progress();
    for (auto open = receives_.begin(); open != receives_.end();) {
      open = is_complete(open->second.request) ? receives_.erase(open) : std::next(open);
    }
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_, &found, &status), "MPI_Iprobe");
    if (found == 0 || !receives_.empty()) break;
    receive(status.MPI_SOURCE, status.MPI_TAG - kTagOffset, discarded);
    if (status.MPI_TAG == kClosedTag) ++closed_peers_;
  }
  if (closed_peers_ < size_ || !sends_.empty() || !receives_.empty()) return false;
  MPI_Comm_free(&comm_);
  return true;
}

}  // namespace roundel
