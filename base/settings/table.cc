#include "base/settings/table.h"

namespace roundel {

std::vector<Setting> settings_table(const SettingChoices& choices) {
  using parsers::auto_or, parsers::bytes, parsers::choice, parsers::integer, parsers::port_range,
      parsers::seconds, parsers::text;
  constexpr int kMaxRanks = 1 << 20;
  constexpr std::size_t kWord = 80;
  constexpr std::size_t kPath = 4096;
  return {
      {"ROUNDEL_LOG_LEVEL", "warning",
       choice(&Settings::log_level, {"trace", "debug", "info", "warning", "error", "fatal", "off"}),
       Scope::rank,
       "How much to log. info adds rank 0's start-up report. debug adds the rest of that report "
       "and the table of selected algorithms. trace adds each operation's negotiation, fusion and "
       "algorithm."},
      {"ROUNDEL_LOG_FILE", "", text(&Settings::log_file, kPath), Scope::rank,
       "A file to append the log to, instead of standard error. In the path, %h is the host name, "
       "%p the process id, %r the rank and %% a percent sign."},
      {"ROUNDEL_LOG_TIME", "1", integer(&Settings::log_time, 0, 1), Scope::rank,
       "Whether each log line starts with the time."},
      {"ROUNDEL_TRANSPORT", "auto", auto_or(&Settings::transport, choices.transport), Scope::job,
       "The transport for negotiation and CPU tensors between hosts, or between the ranks of a job "
       "on one host. auto measures the available ones at start-up and takes the fastest. If a "
       "transport is named and cannot start, init fails."},
      {"ROUNDEL_IFACE", "", text(&Settings::iface, kPath), Scope::rank,
       "The network interfaces on which this rank listens, in order of preference. Each is a name, "
       "a pattern or a subnet: eth0,ib*,10.1.0.0/16. A leading ^ excludes them instead. By "
       "default, all are tried."},
      {"ROUNDEL_PORTS", "0", port_range(&Settings::ports), Scope::rank,
       "The TCP ports to listen on. Each rank on a host needs one, and without MPI the rendezvous "
       "needs one more. 0 means any free port."},
      {"ROUNDEL_TCP_STREAMS", "0", integer(&Settings::tcp_streams, 0, 16), Scope::job,
       "The number of TCP connections over which each data stream is striped, for networks that "
       "limit a single connection. 0 means one for every 25 Gbit/s of link speed, up to 4, and at "
       "least one for each equal NIC."},
      {"ROUNDEL_TCP_THREADS", "0", integer(&Settings::tcp_threads, 0, 16), Scope::rank,
       "The number of threads over which this rank spreads a large collective between hosts over "
       "TCP. 1 starts no thread. 0 chooses by the rank's spare cores and the link speed, up to 8. "
       "A process set uses the lowest number among its ranks."},
      {"ROUNDEL_TCP_CONGESTION", "", text(&Settings::tcp_congestion, kWord), Scope::rank,
       "The TCP congestion control of this rank's connections, such as cubic or bbr. By default it "
       "is the system's, except that CUBIC or Reno replaces BBR where the round trip is under 2 "
       "ms."},
      {"ROUNDEL_RDMA_DEVICE", "", text(&Settings::rdma_device, kPath), Scope::rank,
       "The RDMA devices or ports that verbs may use, such as mlx5_0,mlx5_1:2. By default, those "
       "in NCCL_IB_HCA, or all if that is not set."},
      {"ROUNDEL_RDMA_GID_INDEX", "-1", integer(&Settings::rdma_gid_index, -1, 255), Scope::rank,
       "The GID index for RoCE. -1 chooses one, preferring RoCE v2 with an IPv4 address that is "
       "not link-local."},
      {"ROUNDEL_RDMA_TRAFFIC_CLASS", "-1", integer(&Settings::rdma_traffic_class, -1, 255),
       Scope::rank,
       "The traffic class for RoCE, which is 4 times the DSCP value. -1 uses NCCL_IB_TC, or 0 if "
       "that is not set."},
      {"ROUNDEL_RDMA_SERVICE_LEVEL", "-1", integer(&Settings::rdma_service_level, -1, 15),
       Scope::rank, "The service level for verbs. -1 uses NCCL_IB_SL, or 0 if that is not set."},
      {"ROUNDEL_RDMA_PKEY_INDEX", "-1", integer(&Settings::rdma_pkey_index, -1, 65535), Scope::rank,
       "The index of the InfiniBand partition key in the port's table. -1 uses NCCL_IB_PKEY, or 0 "
       "if that is not set."},
      {"ROUNDEL_BIND", "none", choice(&Settings::bind, {"none", "cores"}), Scope::job,
       "CPU binding. With cores, the ranks of a machine divide its available cores among "
       "themselves, and each is bound to its share."},
      {"ROUNDEL_ALLREDUCE", "auto", auto_or(&Settings::allreduce, choices.allreduce), Scope::job,
       "The allreduce algorithm for CPU tensors on one host. All algorithms give bitwise identical "
       "results."},
      {"ROUNDEL_CROSS_ALLREDUCE", "auto",
       auto_or(&Settings::cross_allreduce, choices.cross_allreduce), Scope::job,
       "The allreduce algorithm between hosts. doubling takes the fewest steps. direct sends the "
       "fewest bytes. halving sends about as few bytes as direct, to far fewer peers. All "
       "algorithms give bitwise identical results."},
      {"ROUNDEL_CROSS_BROADCAST", "auto",
       auto_or(&Settings::cross_broadcast, choices.cross_broadcast), Scope::job,
       "The broadcast algorithm between hosts. tree takes few steps. With chain, each host sends "
       "the data only once."},
      {"ROUNDEL_CHUNK_BYTES", "1M", bytes(&Settings::chunk_bytes, 1), Scope::job,
       "The size of the chunks in which a rank sends a collective between hosts. A few chunks are "
       "in flight at once. The value is clamped to between 4K and 16M."},
      {"ROUNDEL_TUNING_FILE", "", text(&Settings::tuning_file, kPath), Scope::rank,
       "A file from `roundel tune` that selects algorithms by message size. All ranks must load "
       "the same rules."},
      {"ROUNDEL_SINGLE_COPY", "1", integer(&Settings::single_copy, 0, 1), Scope::job,
       "Whether the ranks of a host read each other's large tensors directly, where that is "
       "possible and faster. With 0, all data passes through Roundel's shared buffers."},
      {"ROUNDEL_FUSION_BYTES", "64M", bytes(&Settings::fusion_bytes, 1), Scope::job,
       "The most bytes that are fused into one collective. It is also the size of the GPU's fusion "
       "buffer, which is at least 1M. 0 turns fusion off."},
      {"ROUNDEL_BATCH_DELAY_US", "1000", integer(&Settings::batch_delay_us, 0, 1000000),
       Scope::rank,
       "How many microseconds a small asynchronous operation is delayed so that it can be fused "
       "with later ones; on a GPU, five times as many. A burst of operations extends the delay, "
       "and a wait or a poll ends it. If waits have repeatedly ended it, one operation may be "
       "delayed by 1 ms more."},
      {"ROUNDEL_CACHE_CAPACITY", "16384", integer(&Settings::cache_capacity, 1, 1 << 24),
       Scope::job,
       "The size of each process set's negotiation cache. After this many new tensors, the ones "
       "that have not been used again are evicted."},
      {"ROUNDEL_START_TIMEOUT", "300", seconds(&Settings::start_timeout, 0.1), Scope::rank,
       "How long to wait for the other ranks at start-up, and for NCCL to start."},
      {"ROUNDEL_PEER_TIMEOUT", "30", seconds(&Settings::peer_timeout, 0), Scope::job,
       "How long a rank may send no heartbeat before it is considered lost. 0 turns the timeout "
       "off."},
      {"ROUNDEL_GPU_BACKEND", "auto", choice(&Settings::gpu_backend, {"auto", "nccl", "host"}),
       Scope::job,
       "The backend for CUDA tensors. auto uses NCCL, and falls back to copying through host "
       "memory where NCCL cannot work. nccl raises an error instead of falling back. host always "
       "copies through host memory."},
      {"ROUNDEL_GPU_ALLREDUCE", "auto", auto_or(&Settings::gpu_allreduce, choices.gpu_allreduce),
       Scope::job,
       "The allreduce algorithm for CUDA tensors on several hosts. For the step between hosts, "
       "hierarchical uses NCCL and hierarchical_host uses ROUNDEL_TRANSPORT."},
      {"ROUNDEL_CHECK_FINITE", "off", choice(&Settings::check_finite, {"off", "warn", "raise"}),
       Scope::job,
       "What to do when a reduction gives NaN or Inf. Every rank is told the first such tensor, "
       "and either the rank whose input held the value or that the sum overflowed. An optimizer's "
       "gradients are traced even with off."},
      {"ROUNDEL_STRAGGLER_WARNING", "60", seconds(&Settings::straggler_warning, 0), Scope::rank,
       "How long a rank may keep the others waiting at every step before rank 0 names it in a "
       "warning, once. 0 turns the warning off."},
      {"ROUNDEL_STALL_WARNING", "60", seconds(&Settings::stall_warning, 0), Scope::rank,
       "How long an operation may wait for a slow rank, or make no progress on the GPU, before a "
       "warning is logged. 0 turns the warning off."},
      {"ROUNDEL_STALL_TIMEOUT", "1800", seconds(&Settings::stall_timeout, 0), Scope::job,
       "How long the program may wait for a stalled operation before every rank gets an error. 0 "
       "turns the timeout off."},
      {"ROUNDEL_DEADLOCK_TIMEOUT", "5", seconds(&Settings::deadlock_timeout, 0), Scope::job,
       "How long all ranks may be blocked on operations that cannot match before they get an "
       "error. 0 turns the timeout off."},
      {"ROUNDEL_CALLER_THREADS", "0", integer(&Settings::caller_threads, 0, 4096), Scope::rank,
       "The number of threads in a rank that call Roundel. A deadlock is reported only if all of "
       "them are blocked. 0 counts the threads that have called Roundel so far."},
      {"ROUNDEL_GRACE_PERIOD", "30", seconds(&Settings::grace_period, 0), Scope::rank,
       "How long ranks may keep running after a failure, SIGTERM or SIGUSR1, so that they can "
       "write a checkpoint."},
      {"ROUNDEL_COMMIT_DIR", "", text(&Settings::commit_dir, kPath), Scope::rank,
       "The folder to which the surviving workers write the last commit when an elastic job cannot "
       "continue. By default, the working directory."},
      {"ROUNDEL_RESUME", "", text(&Settings::resume, kPath), Scope::rank,
       "A commit from which an elastic job resumes: a file that was written to ROUNDEL_COMMIT_DIR, "
       "or a folder that holds one."},
      {"ROUNDEL_DUMP_DIR", "", text(&Settings::dump_dir, kPath), Scope::rank,
       "The folder to which the flight recorder is dumped after a failure or on request. By "
       "default, a folder for the job in the temporary directory."},
      {"ROUNDEL_TIMELINE", "", text(&Settings::timeline, kPath), Scope::job,
       "A file in which to record a timeline of all ranks, for Perfetto and `roundel report`."},
      {"ROUNDEL_TIMELINE_MARK_CYCLES", "0", integer(&Settings::timeline_mark_cycles, 0, 1),
       Scope::rank, "Whether the timeline marks the start of each negotiation round."},
      {"ROUNDEL_TIMELINE_BYTES", "256M", bytes(&Settings::timeline_bytes, 1024), Scope::rank,
       "The maximum size of a timeline file."},
      {"ROUNDEL_METRICS_PORT", "0", integer(&Settings::metrics_port, 0, 65535), Scope::rank,
       "The port at which rank 0's host serves a Python job's metrics to Prometheus. 0 serves "
       "none. Beside a C++ or C program, run `roundel metrics`."},
      {"ROUNDEL_METRICS_ADDRESS", "127.0.0.1", text(&Settings::metrics_address, kPath), Scope::rank,
       "The address at which the metrics are served. With 0.0.0.0, anyone who can reach the host "
       "can read them."},
      {"ROUNDEL_SERVE_TORCH_DISTRIBUTED", "0", integer(&Settings::serve_torch_distributed, 0, 1),
       Scope::rank,
       "Whether Roundel serves the groups for which a program asks torch.distributed for gloo, "
       "nccl or the default backend. It must be set before Python starts."},
      {"ROUNDEL_HOST_ID", "", text(&Settings::host_id, kWord), Scope::rank,
       "Ranks with different values are treated as different hosts. Use it to simulate several "
       "hosts on one machine."},
      {"ROUNDEL_RANK", "0", integer(&Settings::rank, 0, kMaxRanks - 1), Scope::rank,
       "This process's rank, in a job started without MPI. The launcher sets it."},
      {"ROUNDEL_SIZE", "1", integer(&Settings::size, 1, kMaxRanks), Scope::rank,
       "The number of ranks, in a job started without MPI. The launcher sets it."},
      {"ROUNDEL_RENDEZVOUS", "", text(&Settings::rendezvous, kPath), Scope::rank,
       "The rendezvous address of a job started without MPI. It is either tcp://HOST:PORT of rank "
       "0, where HOST may be several addresses separated by commas, or the name of a local socket. "
       "The launcher sets it."},
      {"ROUNDEL_SECRET", "", text(&Settings::secret, kPath), Scope::secret,
       "The shared secret with which ranks authenticate each other. It is never sent between them. "
       "The launcher sets it."},
      {"ROUNDEL_SECRET_FILE", "", text(&Settings::secret_file, kPath), Scope::rank,
       "A file that holds the secret, as an alternative to ROUNDEL_SECRET."},
      {"ROUNDEL_JOB", "", text(&Settings::job, kWord), Scope::rank,
       "The job's id, as shown by `roundel status` and in the names of dumps. The launcher sets "
       "it."},
      {"ROUNDEL_LAUNCHER", "", text(&Settings::launcher, kWord), Scope::rank,
       "The local socket over which a rank and the launcher report failures to each other. The "
       "launcher sets it."},
      {"ROUNDEL_ELASTIC", "-1", integer(&Settings::worker, -1, 1 << 30), Scope::rank,
       "This worker's id in an elastic job. The worker asks the launcher for a rank at each init. "
       "The launcher sets it."},
      {"ROUNDEL_SLOT", "0", integer(&Settings::slot, 0, kMaxRanks - 1), Scope::rank,
       "An elastic worker's fixed slot on its host, which is also its local rank. The launcher "
       "sets it."},
  };
}

}  // namespace roundel
