// Launches one process set's collectives on GPUs.
//
// The members make every decision together: whether to use NCCL or to stage through host memory,
// how large the fusion buffer is, and whether a batch can be launched at all.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "collectives/cuda/gpu.h"
#include "collectives/cuda/gpu_algorithms.h"
#include "transports/transport.h"

namespace roundel {

/// The plans of one fused batch of operations.
struct GpuBatch {
  std::span<const Plan> plans;
  std::string label;
  /// The number of operands if the NaN check is on, and otherwise 0.
  std::size_t checked_operands = 0;
  /// Events that follow the kernels which produce the inputs.
  std::vector<Event> inputs_ready{};
  /// Why this rank cannot take part, if it cannot.
  std::optional<Error> problem{};
};

/// Either the launched work, or the reason why no member has launched it.
struct GpuLaunch {
  Work* work;
  std::optional<Error> refusal;
};

class GpuCommunicator {
 public:
  GpuCommunicator(Gpu& gpu, Transport& transport, const Settings& settings, const Log& log,
                  Communicator& comm);

  /// If it throws, the batch may be partly launched, and the job cannot continue.
  Task<GpuLaunch> launch(const GpuBatch& batch);
  /// Waits until the device has run a batch with the NaN check on, and reports what it found.
  Task<> inspect(const GpuBatch& batch, const Work& work, NanReport& nan_report);
  /// Whether tensors go through host memory. It is known after the first launch.
  bool is_staged() const { return staged_; }

 private:
  /// This rank's peers on its own host, and on the other hosts, as global ranks.
  struct Hosts {
    /// Ranks per host. It is 0 if the hosts have unequal numbers, and for a send or receive.
    int ranks_each = 0;
    std::vector<int> local;
    std::vector<int> cross;
  };

  template <class Step>
  std::optional<Error> catch_error(Step step) const;
  /// These are collective, and return the same on every member: an error, or nothing.
  Task<std::optional<Error>> prepare(const GpuBatch& batch);
  Task<std::optional<Error>> agree_on_buffer();
  Task<std::optional<Error>> start(std::optional<Error> problem);
  Task<std::optional<Error>> start_communicators();
  /// Does nothing if `communicator` exists already.
  Task<std::optional<Error>> start_communicator(std::shared_ptr<NcclCommunicator>& communicator,
                                                std::span<const int> part);
  /// Switches to staging through host memory, or returns the error if that is not allowed.
  std::optional<Error> fall_back(const Error& obstacle);

  bool runs_on_host(const Plan& plan) const {
    return staged_ || plan.reduction.op == ReduceOp::adasum;
  }
  const GpuFunction& allreduce() const { return std::get<GpuFunction>(allreduce_->run); }
  bool is_hierarchical(const Plan& plan) const {
    return plan.pattern == Pattern::allreduce &&
           allreduce().cross_stage != GpuFunction::CrossStage::none;
  }
  std::string_view route_of(const Plan& plan) const;
  Task<> enqueue(std::span<const Plan> plans, const Work& work);
  Task<> run(const GpuJob& job);

  Gpu& gpu_;
  Transport& transport_;
  const Settings& settings_;
  const Log& log_;
  Communicator& comm_;
  ControlChannel& control_channel_;
  const ChannelKey& key_;
  int rank_;
  Hosts hosts_;
  const Algorithm* allreduce_;
  bool started_ = false;
  bool staged_ = false;
  std::span<std::byte> buffer_;
  /// For each plan of the current batch: whether all members can run it in place.
  std::vector<bool> in_place_;
  GpuCommunicators comms_;
};

}  // namespace roundel
