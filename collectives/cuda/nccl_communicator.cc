#include "collectives/cuda/nccl_communicator.h"

#include <algorithm>
#include <thread>

#include "base/process.h"

namespace roundel {
namespace {

/// Finalizing waits for the other ranks of the host, which may not be leaving yet.
constexpr Seconds kFinalizeTime{2};

bool finalize(GpuApi& api, NcclComm comm) {
  try {
    api.nccl_finalize(comm);
    for (const auto deadline = after(kFinalizeTime); Clock::now() < deadline;) {
      if (api.nccl_is_idle(comm)) return true;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return false;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::future<void> NcclCommunicator::close(bool gracefully) {
  if (comm_ == nullptr) return {};
  std::promise<void> closed;
  std::future<void> future = closed.get_future();
  std::thread([api = api_, comm = std::exchange(comm_, nullptr), gracefully,
               closed = std::move(closed)]() mutable {
    become_helper_thread("roundel-nccl");
    if (gracefully && finalize(*api, comm)) {
      api->nccl_destroy(comm);
    } else {
      api->nccl_abort(comm);
    }
    api.reset();
    closed.set_value();
  }).detach();
  return future;
}

std::shared_ptr<NcclCommunicator> NcclCommunicators::open(std::shared_ptr<GpuApi> api,
                                                          const NcclId& id, int rank, int size) {
  return open_.emplace_back(std::make_shared<NcclCommunicator>(std::move(api), id, rank, size));
}

void NcclCommunicators::close_unused() {
  for (auto& communicator : open_) {
    if (communicator.use_count() == 1)
      closing_.push_back(std::exchange(communicator, {})->close(true));
  }
  std::erase(open_, nullptr);
  std::erase_if(closing_, [](const auto& closed) {
    return closed.wait_for(Seconds(0)) == std::future_status::ready;
  });
}

void NcclCommunicators::discard(const std::shared_ptr<NcclCommunicator>& communicator) {
  if (std::erase(open_, communicator) != 0) closing_.push_back(communicator->close(false));
}

bool NcclCommunicators::close_all(bool gracefully, Clock::time_point deadline) {
  for (const auto& communicator : open_) closing_.push_back(communicator->close(gracefully));
  open_.clear();
  return std::all_of(closing_.begin(), closing_.end(), [&](const auto& closed) {
    return closed.wait_until(deadline) == std::future_status::ready;
  });
}

}  // namespace roundel
