#include "transports/mpi/mpi_fabric.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "transports/mpi/calls.h"
#include "transports/mpi/streams.h"

namespace roundel {
namespace {

/// MPI promises only 15 bits of tags, and Intel MPI has 19. So the closing message and the
/// measurement at start-up take the lowest tags, and the streams' tags are shifted above them.
constexpr int kClosedTag = 0;
constexpr int kMpiMeasurementTag = 1;
constexpr int kTagOffset = 2;

int mpi_tag_of(int tag) {
  return tag == Fabric::kMeasurementTag ? kMpiMeasurementTag : tag + kTagOffset;
}

/// Over RDMA, long messages cost less for each byte. Without it MPI uses TCP, where the round trip
/// that starts a long message queues behind the data on the one connection. So a message and its
/// header then stay within Open MPI's eager limit for TCP, 64 KiB. All ranks must call this.
std::size_t agree_on_longest_message(MPI_Comm comm) {
  std::error_code absent;
  int has_rdma = !std::filesystem::is_empty("/sys/class/infiniband", absent) && !absent ? 1 : 0;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &has_rdma, 1, MPI_INT, MPI_MIN, comm), "MPI_Allreduce");
  return has_rdma != 0 ? 256 << 10 : 63 << 10;
}

}  // namespace

MpiFabric::MpiFabric(MPI_Comm comm) : comm_(comm), messages_(comm, agree_on_longest_message(comm)) {
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
  int* bound = nullptr;
  int has_bound = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&bound), &has_bound);
  check_mpi(MPI_Allreduce(bound, &highest_tag_, 1, MPI_INT, MPI_MIN, comm), "MPI_Allreduce");
}

bool MpiFabric::supports_tag(int tag) const { return mpi_tag_of(tag) <= highest_tag_; }

std::unique_ptr<Stream> MpiFabric::open(int peer, int tag) {
  return open_mpi_stream(messages_, peer, mpi_tag_of(tag));
}

std::unique_ptr<Stream> MpiFabric::open_matched(int peer, int tag) {
  // A process set that was closed in a transfer has left its scratch memory behind.
  messages_.cancel_abandoned();
  messages_.retire_abandoned();
  return open_matched_mpi_stream(messages_, peer, mpi_tag_of(tag));
}

void MpiFabric::register_region(const Region& region) {
  messages_.regions().add(std::make_shared<const Region>(region));
}

void MpiFabric::deregister_region(const Region& region) noexcept {
  messages_.regions().remove(region);
}

bool MpiFabric::prepare_to_sleep(std::vector<pollfd>& /*watched*/) {
  if (std::exchange(messages_.has_pending, false) && !mpi_is_finalized()) progress_while_busy();
  if (std::exchange(messages_.is_awaited, false)) return false;
  // This rank is waiting on another fabric. Let MPI progress, since a peer may need its pending
  // sends.
  if (!mpi_is_finalized()) messages_.probe(MPI_ANY_SOURCE, MPI_ANY_TAG);
  return true;
}

// MPI moves bytes only during calls, and UCX over TCP moves one fragment of 8 KiB in each. No
// message may complete for many calls, which the engine would answer with ever longer sleeps. MPI
// does not say whether a call has moved anything, but one that has takes longer than an idle one.
void MpiFabric::progress_while_busy() {
  constexpr int kBusyFactor = 3;
  constexpr Clock::duration kLongestBurst = std::chrono::microseconds(500);
  // One unusually quick call must not make all later ones look busy.
  quickest_call_ += quickest_call_ / 8;
  const Clock::time_point start = Clock::now();
  for (Clock::time_point last = start; last - start < kLongestBurst;) {
    // A probe that finds a message makes no progress, and no rank sends to itself with this tag.
    messages_.probe(rank_, kTagOffset);
    const Clock::time_point now = Clock::now();
    const Clock::duration taken = now - std::exchange(last, now);
    quickest_call_ = std::min(quickest_call_, taken);
    if (taken <= kBusyFactor * quickest_call_) return;
  }
}

void MpiFabric::close() {
  if (mpi_is_finalized()) return;
  messages_.cancel_abandoned();
  for (int peer = 0; peer < size_; ++peer) messages_.notify(peer, kClosedTag);
}

bool MpiFabric::drain() {
  while (const std::optional<int> tag = messages_.discard_next()) {
    if (tag == kClosedTag) ++closed_peers_;
  }
  messages_.free_spare_buffers();
  if (!messages_.retire_abandoned() || closed_peers_ < size_) return false;
  MPI_Comm_free(&comm_);
  return true;
}

}  // namespace roundel
