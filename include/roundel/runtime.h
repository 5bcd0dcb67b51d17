// `Runtime`, which is one rank of a job, and `Handle`, which is one of its operations.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "roundel/error.h"
#include "roundel/export.h"
#include "roundel/request.h"
#include "roundel/stats.h"

namespace roundel {

class Coordinator;
struct Operation;

/// Describes a thread that is blocked in the runtime, for the deadlock detector and its messages.
struct Caller {
  /// Such as "train.py:42".
  std::string location{};
  /// How many of the program's threads call the runtime, this one included, if that is known.
  int threads = 0;
  /// If the count is unknown: the kernel's ids of the threads that might call the runtime. Only
  /// those that have called it are counted.
  std::vector<int> thread_ids{};
};

struct Config {
  /// Values that take the place of environment variables, such as {"ROUNDEL_TRANSPORT", "mpi"}.
  std::map<std::string, std::string> settings{};
  /// Points to the `MPI_Comm` to run on. The runtime duplicates it.
  const void* mpi_comm = nullptr;
  /// The ranks of `MPI_COMM_WORLD` to run on, if not all. Only they construct a runtime.
  std::vector<int> mpi_ranks{};
  /// Called about ten times a second by a thread that is blocked in the runtime. It can throw to
  /// abandon the wait; the operation stays in flight.
  std::function<void()> check_interrupt{};
  /// Also called by a blocked thread. If it is unset, the deadlock detector assumes that any thread
  /// of the process might call the runtime.
  std::function<Caller()> describe_caller{};
  /// Returns the stack traces of the program's threads, for `roundel status` and for ranks that are
  /// waiting for this one. One of Roundel's own threads calls it, at any time.
  std::function<std::string()> describe_stacks{};
};

/// How the hosts of an elastic job will change in the next generation.
enum class HostChange : std::uint8_t { none, removed, added, mixed };

/// Configurations for a job whose ranks are threads: each thread builds a `Runtime` from its own.
ROUNDEL_API std::vector<Config> thread_configs(int ranks);

/// A submitted request. Dropping the handle does not cancel it.
class ROUNDEL_API Handle {
 public:
  /// Blocks until the outputs can be used, or throws the operation's error. With CUDA tensors it
  /// returns after the launch, having made the request's stream wait for the result.
  void wait() const;
  /// The same for a consumer on another `cudaStream_t`.
  void wait(void* stream) const;
  /// Whether `wait` would return at once. Unlike `poll`, it does not flush queued operations.
  bool ready() const;
  /// Whether the operation has ended, on the device too. `wait` then returns or throws its error.
  /// Once GPU collectives have been aborted, both throw, whatever the operation.
  bool poll() const;
  /// Detaches the operation from the caller, whose tensors and hooks it then never uses again. It
  /// goes on with a copy of its inputs, so the other ranks still get their results. `wait` throws
  /// from then on. CUDA tensors are copied on the request's stream.
  ///
  /// Returns false, and changes nothing, if all ranks have matched the operation, if it has ended,
  /// or if its `input_ready` hook still returns false.
  bool cancel() const;

  /// After `wait`: the output of an operand, or null if this rank gets none.
  const Tensor* output(std::size_t index = 0) const;
  /// Shares the ownership of an output that the runtime allocated, which is otherwise freed with
  /// the last copy of this handle. GPU memory is freed on the stream that waited for it.
  std::shared_ptr<void> output_memory(std::size_t index = 0) const;
  /// After `wait`: the rows that came from each member in an allgather, alltoall, gather or
  /// scatter.
  std::span<const std::int64_t> received_splits(std::size_t index = 0) const;
  /// After a checked reduction has ended: why its result is not finite, or null if it is finite.
  const NonFinite* non_finite() const;

 private:
  friend class Runtime;
  Handle(std::shared_ptr<Coordinator> coordinator, std::shared_ptr<Operation> operation);

  std::shared_ptr<Coordinator> coordinator_;
  std::shared_ptr<Operation> operation_;
};

/// One rank of a job. Any thread may call any method.
class ROUNDEL_API Runtime {
 public:
  /// Connects to the job's other ranks. With no launcher, the job has one rank. In an elastic job,
  /// each new runtime of the process joins the next generation, or throws `dismissed`.
  explicit Runtime(const Config& config = {});
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  int rank() const;
  int size() const;
  /// This rank's index among the ranks of its host.
  int local_rank() const;
  int local_size() const;
  /// This rank's index among the ranks that have the same local rank.
  int cross_rank() const;
  int cross_size() const;
  /// Whether all hosts have the same number of ranks.
  bool is_homogeneous() const;
  /// Whether the rendezvous used MPI.
  bool uses_mpi() const;

  /// Starts a request in the background. On a capturing stream it returns once all members have
  /// captured the request, and `wait` must follow before the capture ends.
  Handle submit(Request request);
  /// Like `submit` and `wait`, but the calling thread does the work, which saves a wake-up.
  Handle run(Request request);
  /// `run` without its wait, which must follow at once. The caller then has a handle to cancel if
  /// that wait is interrupted.
  Handle begin_run(Request request);
  /// `submit` and `run` with the least overhead, for small tensors.
  Handle submit_dense(const DenseRequest& request);
  void run_dense(const DenseRequest& request);
  /// Blocks until the GPU collectives launched so far have ended, and throws if the job has failed.
  /// Call it before saving results. If CUDA graphs hold collectives, it also waits for `stream`, on
  /// which they are replayed. Returns false, at once, if this rank has used no GPU.
  bool wait_for_gpu(void* stream = nullptr);
  /// Sets a hook for the moment before GPU collectives are aborted, when the streams that wait for
  /// them have yet to run on with undefined data. Any thread may call it, and it must not call the
  /// runtime.
  void before_gpu_abort(std::function<void(const Error&)> hook);
  /// Whether `peer` has sent this rank a message with that name, for which no receive has been
  /// submitted. Like `MPI_Iprobe`, it waits for no rank, and a message may take several calls to
  /// show. It throws if the job has failed, and is false for a peer that has left cleanly.
  bool has_message(int peer, const std::string& name);
  /// Whether `peer` is known to have left the job, so that no message can come from it.
  bool has_left(int peer);

  /// Declares that this rank is out of data, and blocks until all ranks have joined. Meanwhile it
  /// takes part in the others' reductions and gathers, but contributes nothing. Returns the rank
  /// that joined last. `device` is the GPU to use for that, if this rank has not used one yet.
  int join(int device = kCpu);

  /// Returns the id of a new process set. Every rank of the job calls it, with the same ranks.
  int add_process_set(std::vector<int> ranks);
  /// Every rank of the job calls it. Operations that not all members had submitted fail.
  void remove_process_set(int id);
  /// A number for `open_process_set` that no call on any rank has returned before. One member of
  /// the set calls it, and tells the others. A rank can have numbered 262144 / `size()` sets that
  /// some member has yet to close.
  std::int64_t new_process_set_number();
  /// Returns the id of a set that only its members know of, and that may have the same ranks as
  /// another. They all pass the same `number`, from `new_process_set_number`. A job that never
  /// calls that may instead use each number below 262144 once.
  int open_process_set(std::int64_t number, std::vector<int> ranks);
  /// Leaves an opened set and frees its resources, without waiting for the other members. This
  /// rank's unfinished operations in it fail, and so do those of other members that need this rank.
  /// A send, a receive or a GPU collective that is already matched still completes.
  void close_process_set(int id);

  /// Whether any rank has been sent SIGTERM or SIGUSR1. Every rank calls it, once a step, and all
  /// get the same answer. From the first call on, those signals no longer end the process.
  bool should_stop();

  /// An elastic job's generation, which starts at 0 and rises with each change of membership. In
  /// any other job it is -1.
  int generation() const;
  /// Whether ranks are about to be added or removed, so that the program should build a new
  /// runtime. Every rank calls it, and all get the same answer. `known` is a change that this rank
  /// has learnt of by other means.
  HostChange check_hosts(HostChange known = HostChange::none);
  /// Tells the launcher that this rank now holds the job's state, as of that many commits. The
  /// launcher can then keep a rank with the state in the job, and end a job that has none left.
  void confirm_state(std::int64_t commits);
  /// This generation's values of RANK, WORLD_SIZE and the like, which other libraries read.
  std::map<std::string, std::string> seat_variables() const;

  /// Records a timeline of all ranks. Rank 0's calls apply to the whole job, and other ranks' calls
  /// do nothing.
  void start_timeline(const std::string& path, bool mark_cycles = false);
  void stop_timeline();
  Stats stats() const;
  /// The id by which `roundel status` and the other commands know this job.
  const std::string& job_id() const;
  /// Counts a training step for `roundel top`, the metrics and the timeline. A `Reducer` does so by
  /// itself. `optimizer` is any address: optimizers that step in turn count as one step.
  void count_step(const void* optimizer = nullptr);
  /// Writes this rank's flight recorder into a folder, by default ROUNDEL_DUMP_DIR, and returns the
  /// file's path.
  std::string dump_recorder(const std::string& folder = "") const;

  /// Ends the job. Every other rank gets an error that names this one and the reason.
  void abort(const std::string& reason);
  /// The same. If the cause is a lost peer, that peer is named instead of this rank.
  void abort(const Error& cause);
  /// Leaves the job, without waiting for ranks that are still running. The destructor does the
  /// same. If GPU collectives were aborted and no call has thrown that error yet, this one does
  /// (the destructor does not), and the process can no longer exit with status 0.
  void shutdown();
  /// The same. `circumstance`, such as "at step 7", appears in the error of any rank that still
  /// needs this one.
  void shutdown(const std::string& circumstance);

 protected:
  /// For Roundel's own tests, which assemble a rank from simulated parts.
  explicit Runtime(std::shared_ptr<Coordinator> coordinator);

 private:
  friend class Download;
  friend class Reducer;

  /// Shuts down, and returns the error that `shutdown` throws, if any.
  std::optional<Error> leave(const std::string& circumstance);

  std::shared_ptr<Coordinator> coordinator_;
  /// A simulated rank's errors leave the process's exit status alone.
  bool is_simulated_ = false;
};

/// The runtime that Python's `init` and C's `roundel_init` start, so that a program and its
/// extensions are one rank. Null while there is none.
ROUNDEL_API std::shared_ptr<Runtime> default_runtime();
/// Returns false if a default runtime exists already. The caller that gets true must stop it.
ROUNDEL_API bool start_default_runtime(const Config& config = {});
ROUNDEL_API void stop_default_runtime(const std::string& circumstance = "");

}  // namespace roundel
