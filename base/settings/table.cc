#include "base/settings/table.h"

namespace roundel {

std::vector<Setting> settings_table(const SettingChoices& choices) {
  using parsers::auto_or, parsers::bytes, parsers::choice, parsers::integer, parsers::port_range,
      parsers::seconds, parsers::text;
  constexpr int kMostRanks = 1 << 20;
  constexpr std::size_t kWord = 80;
  constexpr std::size_t kPath = 4096;
  return {
      {"ROUNDEL_LOG_LEVEL", "warning",
       choice(&Settings::log_level, {"trace", "debug", "info", "warning", "error", "fatal", "off"}),
       Scope::rank,
       "How much to log. info adds rank 0's start-up report, debug the rows that it leaves out and "
       "the selector's table, and trace each operation's negotiation, fusion and algorithm."},
      {"ROUNDEL_LOG_FILE", "", text(&Settings::log_file, kPath), Scope::rank,
       "A file that the log is appended to, in place of standard error. %h is the host, %p the "
       "process id, %r the rank and %% a percent sign."},
      {"ROUNDEL_LOG_TIME", "1", integer(&Settings::log_time, 0, 1), Scope::rank,
       "With 0, the log's lines do not start with the time."},
      {"ROUNDEL_TRANSPORT", "auto", auto_or(&Settings::transport, choices.transport), Scope::job,
       "What carries negotiation and CPU data between hosts, or in a job of one host between its "
       "ranks. auto is the fastest in a short measurement. One that is named here and cannot start "
       "is an error."},
      {"ROUNDEL_IFACE", "", text(&Settings::iface, kPath), Scope::rank,
       "The interfaces on which this rank listens, by name, pattern or subnet, the best "
       "first: eth0,ib*,10.1.0.0/16. A leading ^ excludes them instead. By default, all are "
       "tried."},
      {"ROUNDEL_PORTS", "0", port_range(&Settings::ports), Scope::rank,
       "The TCP ports to listen on, of which each rank of a host needs one, and a rendezvous "
       "without MPI one more. 0 is any."},
      {"ROUNDEL_TCP_STREAMS", "0", integer(&Settings::tcp_streams, 0, 16), Scope::job,
       "How many sockets share each flow of data, for networks that cap a single connection. 0 is "
       "one for every 25 Gbit/s of the interfaces' speed, up to 4."},
      {"ROUNDEL_RDMA_DEVICE", "", text(&Settings::rdma_device, kPath), Scope::rank,
       "The RDMA ports that verbs may use, such as mlx5_0,mlx5_1:2. By default, those in "
       "NCCL_IB_HCA, or all."},
      {"ROUNDEL_RDMA_GID_INDEX", "-1", integer(&Settings::rdma_gid_index, -1, 255), Scope::rank,
       "The GID for RoCE. -1 prefers RoCE v2 with an IPv4 address that is not link-local."},
      {"ROUNDEL_RDMA_TRAFFIC_CLASS", "-1", integer(&Settings::rdma_traffic_class, -1, 255),
       Scope::rank,
       "The traffic class for RoCE, which is 4 times the DSCP. -1 is NCCL_IB_TC, or 0."},
      {"ROUNDEL_RDMA_SERVICE_LEVEL", "-1", integer(&Settings::rdma_service_level, -1, 15),
       Scope::rank, "The service level for verbs. -1 is NCCL_IB_SL, or 0."},
      {"ROUNDEL_RDMA_PKEY_INDEX", "-1", integer(&Settings::rdma_pkey_index, -1, 65535), Scope::rank,
       "The InfiniBand partition, by its place in the port's table. -1 is NCCL_IB_PKEY, or 0."},
      {"ROUNDEL_BIND", "none", choice(&Settings::bind, {"none", "cores"}), Scope::job,
       "With cores, the ranks of a machine divide the cores that they may use among themselves."},
      {"ROUNDEL_ALLREDUCE", "auto", auto_or(&Settings::allreduce, choices.allreduce), Scope::job,
       "The allreduce algorithm for CPU tensors on one host. All give the same bits."},
      {"ROUNDEL_CROSS_ALLREDUCE", "auto",
       auto_or(&Settings::cross_allreduce, choices.cross_allreduce), Scope::job,
       "The allreduce algorithm between hosts. doubling takes the fewest steps, direct sends the "
       "fewest bytes, and halving about as few to far fewer peers. All give the same bits."},
      {"ROUNDEL_CROSS_BROADCAST", "auto",
       auto_or(&Settings::cross_broadcast, choices.cross_broadcast), Scope::job,
       "The broadcast algorithm between hosts. tree takes few steps, and in a chain each host "
       "sends only once."},
      {"ROUNDEL_CHUNK_BYTES", "1M", bytes(&Settings::chunk_bytes, 1), Scope::job,
       "How much of a collective a rank passes between hosts at a time, from 4K to 16M in effect. "
       "A few chunks are under way at once."},
      {"ROUNDEL_TUNING_FILE", "", text(&Settings::tuning_file, kPath), Scope::rank,
       "A selector table that `roundel tune` wrote. All ranks must load the same rules."},
      {"ROUNDEL_FUSION_BYTES", "64M", bytes(&Settings::fusion_bytes, 1), Scope::job,
       "The most that is fused into one collective, and the size of the GPU's fusion buffer (1M at "
       "least). 0 turns fusion off."},
      {"ROUNDEL_BATCH_DELAY_US", "1000", integer(&Settings::batch_delay_us, 0, 1000000),
       Scope::rank,
       "How long a small asynchronous operation is held so that others can join it, in "
       "microseconds; five times that on a GPU. A burst prolongs the delay, and waiting or polling "
       "ends it. After waits that have kept ending it, one operation may be held 1 ms longer."},
      {"ROUNDEL_CACHE_CAPACITY", "16384", integer(&Settings::cache_capacity, 1, 1 << 24),
       Scope::job,
       "How many new tensors a process set learns before it forgets those that did not come back."},
      {"ROUNDEL_START_TIMEOUT", "300", seconds(&Settings::start_timeout, 0.1), Scope::rank,
       "How long to wait for the other ranks at start-up, and for NCCL to start."},
      {"ROUNDEL_PEER_TIMEOUT", "30", seconds(&Settings::peer_timeout, 0), Scope::job,
       "How long a rank may give no heartbeat before it counts as lost. 0 is for ever."},
      {"ROUNDEL_GPU_BACKEND", "auto", choice(&Settings::gpu_backend, {"auto", "nccl", "host"}),
       Scope::job,
       "What carries CUDA tensors. auto is NCCL, or host memory where NCCL cannot work. With nccl, "
       "that is an error."},
      {"ROUNDEL_GPU_ALLREDUCE", "auto", auto_or(&Settings::gpu_allreduce, choices.gpu_allreduce),
       Scope::job,
       "The allreduce algorithm for CUDA tensors on several hosts. Between hosts, hierarchical "
       "uses NCCL and hierarchical_host uses ROUNDEL_TRANSPORT."},
      {"ROUNDEL_CHECK_FINITE", "off", choice(&Settings::check_finite, {"off", "warn", "raise"}),
       Scope::job,
       "What a NaN or Inf in a reduction leads to. Every rank learns the first such tensor, and "
       "whose input held it or that the sum overflowed. An optimizer's gradients are traced even "
       "with off."},
      {"ROUNDEL_STALL_WARNING", "60", seconds(&Settings::stall_warning, 0), Scope::rank,
       "How long an operation may wait for a slow rank, or stand still on the GPU, before a "
       "warning. 0 is for ever."},
      {"ROUNDEL_STALL_TIMEOUT", "1800", seconds(&Settings::stall_timeout, 0), Scope::job,
       "How long a program may wait for such an operation before every rank gets an error. 0 is "
       "for ever."},
      {"ROUNDEL_DEADLOCK_TIMEOUT", "5", seconds(&Settings::deadlock_timeout, 0), Scope::job,
       "How long ranks may all wait for operations that cannot match before they get an error. 0 "
       "is for ever."},
      {"ROUNDEL_CALLER_THREADS", "0", integer(&Settings::caller_threads, 0, 4096), Scope::rank,
       "How many of a rank's threads call Roundel. A deadlock is an error only if all of them "
       "wait. 0 counts those that have called it so far."},
      {"ROUNDEL_GRACE_PERIOD", "30", seconds(&Settings::grace_period, 0), Scope::rank,
       "How long ranks may run on after a failure, SIGTERM or SIGUSR1, so that they can write a "
       "checkpoint."},
      {"ROUNDEL_COMMIT_DIR", "", text(&Settings::commit_dir, kPath), Scope::rank,
       "Where the survivors of an elastic job that cannot go on write its last commit. By default, "
       "the working directory."},
      {"ROUNDEL_RESUME", "", text(&Settings::resume, kPath), Scope::rank,
       "Such a commit, or a folder that holds one, from which an elastic job starts."},
      {"ROUNDEL_DUMP_DIR", "", text(&Settings::dump_dir, kPath), Scope::rank,
       "Where the flight recorder is dumped after a failure or on request. By default, a folder "
       "for the job in the temporary directory."},
      {"ROUNDEL_TIMELINE", "", text(&Settings::timeline, kPath), Scope::job,
       "A file in which to record a timeline of all ranks, for Perfetto and `roundel report`."},
      {"ROUNDEL_TIMELINE_MARK_CYCLES", "0", integer(&Settings::timeline_mark_cycles, 0, 1),
       Scope::rank, "With 1, the timeline marks the start of each round of negotiation."},
      {"ROUNDEL_TIMELINE_BYTES", "256M", bytes(&Settings::timeline_bytes, 1024), Scope::rank,
       "The size past which a timeline does not grow."},
      {"ROUNDEL_HOST_ID", "", text(&Settings::host_id, kWord), Scope::rank,
       "Ranks with different values count as different hosts, to try a layout on one machine."},
      {"ROUNDEL_RANK", "0", integer(&Settings::rank, 0, kMostRanks - 1), Scope::rank,
       "This rank, in a launch without MPI. The launcher sets it."},
      {"ROUNDEL_SIZE", "1", integer(&Settings::size, 1, kMostRanks), Scope::rank,
       "The number of ranks in a launch without MPI. The launcher sets it."},
      {"ROUNDEL_RENDEZVOUS", "", text(&Settings::rendezvous, kPath), Scope::rank,
       "Where ranks meet without MPI: tcp://HOST:PORT of rank 0, with commas between several "
       "addresses, or the name of a local socket. The launcher sets it."},
      {"ROUNDEL_SECRET", "", text(&Settings::secret, kPath), Scope::secret,
       "What ranks prove to each other that they know, without sending it. The launcher sets it."},
      {"ROUNDEL_SECRET_FILE", "", text(&Settings::secret_file, kPath), Scope::rank,
       "A file that holds the secret, in place of ROUNDEL_SECRET."},
      {"ROUNDEL_JOB", "", text(&Settings::job, kWord), Scope::rank,
       "The job's id, as `roundel status` and the names of dumps show it. The launcher sets it."},
      {"ROUNDEL_LAUNCHER", "", text(&Settings::launcher, kWord), Scope::rank,
       "The local socket on which a rank and its launcher tell each other of failures. The "
       "launcher sets it."},
      {"ROUNDEL_ELASTIC", "-1", integer(&Settings::worker, -1, 1 << 30), Scope::rank,
       "This worker's number in an elastic job, where it asks for a rank at each start. The "
       "launcher sets it."},
      {"ROUNDEL_SLOT", "0", integer(&Settings::slot, 0, kMostRanks - 1), Scope::rank,
       "An elastic worker's fixed place on its host, which is also its local rank. The launcher "
       "sets it."},
  };
}

}  // namespace roundel
