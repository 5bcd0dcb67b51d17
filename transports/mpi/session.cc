#include "transports/mpi/session.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "transports/mpi/calls.h"

namespace roundel {
namespace {

/// MPI_Init waits for every rank and cannot be interrupted, so a timeout has to exit the process.
void init_mpi(Clock::time_point deadline) {
  std::promise<void> returned;
  const std::jthread watchdog([deadline, done = returned.get_future()] {
    if (done.wait_until(deadline) == std::future_status::ready) return;
    std::fputs(
        "Roundel could not start: not all ranks called init within ROUNDEL_START_TIMEOUT; one may "
        "have exited before it\n",
        stderr);
    _exit(1);
  });
  int provided = 0;
  const int result = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  returned.set_value();
  check_mpi(result, "MPI_Init_thread");
}

}  // namespace

class MpiSession::FabricHandle final : public Fabric {
 public:
  explicit FabricHandle(MPI_Comm comm) : fabric_(std::make_unique<MpiFabric>(comm)) {}
  ~FabricHandle() override { instance().retire(std::move(fabric_)); }

  bool supports_tag(int tag) const override { return fabric_->supports_tag(tag); }
  std::unique_ptr<Stream> open(int peer, int tag) override { return fabric_->open(peer, tag); }
  std::unique_ptr<Stream> open_matched(int peer, int tag) override {
    return fabric_->open_matched(peer, tag);
  }
  void register_region(const Region& region) override { fabric_->register_region(region); }
  void deregister_region(const Region& region) noexcept override {
    fabric_->deregister_region(region);
  }
  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    return instance().lost_peer_ || fabric_->prepare_to_sleep(watched);
  }

 private:
  std::unique_ptr<MpiFabric> fabric_;
};

MpiSession& MpiSession::instance() {
  static auto* const session = new MpiSession;  // Exit handlers still need it.
  return *session;
}

void MpiSession::start(Clock::time_point deadline) {
  const std::scoped_lock lock(mutex_);
  if (mpi_is_finalized()) {
    fail(ErrorCode::unsupported, "the program has finalized MPI, which cannot start again");
  }
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  init_mpi(deadline);
  owner_pid_ = getpid();
  on_exit([](int status, void* /*unused*/) { instance().end(status); }, nullptr);
}

std::unique_ptr<Fabric> MpiSession::adopt(MPI_Comm comm) {
  drain_retired();
  return std::make_unique<FabricHandle>(comm);
}

void MpiSession::retire(std::unique_ptr<MpiFabric> fabric) {
  try {
    if (!lost_peer_) fabric->close();
  } catch (const Error&) {
    lost_peer_ = true;  // MPI is broken, so leave it alone from now on.
  }
  const std::scoped_lock lock(mutex_);
  retired_.push_back(std::move(fabric));
}

bool MpiSession::drain_retired() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(retired_, [](const auto& fabric) { return fabric->drain(); });
  return retired_.empty();
}

void MpiSession::end(int exit_status) {
  if (getpid() != owner_pid_ || mpi_is_finalized()) return;
  // MPI_Finalize waits for every rank. Without it, mpirun ends the job and reports this status.
  if (exit_status != 0 || lost_peer_) return;
  while (!drain_retired()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  MPI_Finalize();
}

}  // namespace roundel
