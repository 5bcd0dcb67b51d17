#include "transports/mpi/module.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <thread>

#include "transports/mpi/calls.h"
#include "transports/mpi/session.h"

namespace roundel {
namespace {

/// Polled, since a blocking call would spin and could not be interrupted.
void await(MPI_Request& request, const Deadline& deadline) {
  while (!is_complete(request)) {
    if (deadline.has_passed()) {
      MpiSession::instance().note_lost_peer();
      fail(ErrorCode::peer_lost, "not all ranks called init within ROUNDEL_START_TIMEOUT");
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

MPI_Comm duplicate(MPI_Comm comm, const Deadline& deadline) {
  if (comm == MPI_COMM_NULL) reject("the communicator is MPI_COMM_NULL");
  // MPI writes the result asynchronously, so it must be leaked if the wait is abandoned.
  auto* copy = new MPI_Comm;
  MPI_Request request{};
  check_mpi(MPI_Comm_idup(comm, copy, &request), "MPI_Comm_idup");
  await(request, deadline);
  return *std::unique_ptr<MPI_Comm>(copy);
}

MPI_Comm subset_of_world(std::span<const int> ranks) {
  int own = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  std::set<int> seen;
  for (const int rank : ranks) {
    if (rank < 0 || rank >= size) reject("rank {} is not among the job's {} ranks", rank, size);
    if (!seen.insert(rank).second) reject("rank {} is listed twice", rank);
  }
  if (!seen.contains(own)) reject("this is rank {}, which is not among the ranks to run on", own);
  MPI_Group world{};
  MPI_Group group{};
  MPI_Comm comm{};
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, static_cast<int>(ranks.size()), ranks.data(), &group);
  check_mpi(MPI_Comm_create_group(MPI_COMM_WORLD, group, 0, &comm), "MPI_Comm_create_group");
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  return comm;
}

class MpiBootstrap final : public Bootstrap, public MpiCommunicator {
 public:
  explicit MpiBootstrap(MPI_Comm comm) : comm_(comm) {
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm_, &rank_);
    MPI_Comm_size(comm_, &size_);
  }
  ~MpiBootstrap() override { MPI_Comm_free(&comm_); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool uses_mpi() const override { return true; }

  // Creating the communicator has synchronized the ranks, so these blocking calls return soon.
  std::vector<std::string> allgather(const std::string& message) override {
    const int length = static_cast<int>(message.size());
    std::vector<int> lengths(size_);
    check_mpi(MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, comm_),
              "MPI_Allgather");
    std::vector<int> starts(size_ + 1);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    std::string all(starts.back(), '\0');
    check_mpi(MPI_Allgatherv(message.data(), length, MPI_BYTE, all.data(), lengths.data(),
                             starts.data(), MPI_BYTE, comm_),
              "MPI_Allgatherv");
    // Intel MPI may return while a send still waits for its connection, and then needs another MPI
    // call to progress. The first barrier flushes those sends. The second flushes the first, over
    // connections that now exist.
    for (int barrier = 0; barrier < 2; ++barrier) check_mpi(MPI_Barrier(comm_), "MPI_Barrier");
    std::vector<std::string> messages(size_);
    for (int rank = 0; rank < size_; ++rank) {
      messages[rank] = all.substr(starts[rank], lengths[rank]);
    }
    return messages;
  }

  void require_fabric() const override {
    int level = 0;
    MPI_Query_thread(&level);
    if (level < MPI_THREAD_MULTIPLE) {
      fail(ErrorCode::unsupported,
           "sending data through MPI needs MPI_THREAD_MULTIPLE, but MPI was started with less");
    }
  }

  std::unique_ptr<Fabric> open_fabric() override {
    MPI_Comm own = MPI_COMM_NULL;
    check_mpi(MPI_Comm_dup(comm_, &own), "MPI_Comm_dup");
    return MpiSession::instance().adopt(own);
  }

 private:
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
};

class Module final : public MpiModule {
 public:
  std::string library_version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    std::string version = text.data();
    std::ranges::replace(version, '\t', ' ');
    return version.substr(0, version.find_first_of(",\n"));
  }

  int start(Clock::time_point deadline) override {
    MpiSession::instance().start(deadline);
    int size = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    return size;
  }

  std::unique_ptr<Bootstrap> bootstrap(const void* comm, std::span<const int> ranks,
                                       const Deadline& deadline) override {
    if (comm == nullptr && !ranks.empty()) {
      return std::make_unique<MpiBootstrap>(subset_of_world(ranks));
    }
    MPI_Comm parent = comm != nullptr ? *static_cast<const MPI_Comm*>(comm) : MPI_COMM_WORLD;
    return std::make_unique<MpiBootstrap>(duplicate(parent, deadline));
  }

  void note_lost_peer() override { MpiSession::instance().note_lost_peer(); }
};

}  // namespace
}  // namespace roundel

extern "C" ROUNDEL_API roundel::MpiModule* roundel_mpi_module() {
  static roundel::Module module;
  return &module;
}
