#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "collectives/cuda/gpu.h"
#include "collectives/cuda/gpu_algorithms.h"
#include "transports/transport.h"

namespace roundel {

struct GpuBatch {
  std::span<const Plan> plans;
  std::string label;
  /// How many operands it has, if they are to be checked for being finite.
  std::size_t checked_operands = 0;
  /// Recorded behind the kernels that produce the inputs.
  std::vector<Event> inputs_ready{};
  /// Why this rank cannot take part, if it cannot.
  std::optional<Error> problem{};
};

/// Either the batch on the device, or why no member has launched it.
struct GpuLaunch {
  Work* flight;
  std::optional<Error> refusal;
};

/// One process set's GPU work. Its members decide everything together: whether to use NCCL, with
/// how large a buffer, and whether a batch can be launched at all.
class GpuCommunicator {
 public:
  GpuCommunicator(Gpu& gpu, Transport& transport, const Settings& settings, const Log& log,
                  Communicator& comm);

  /// An exception means that only a part may have been launched, which the job cannot survive.
  Task<GpuLaunch> launch(const GpuBatch& batch);
  /// Waits until the device has run a checked batch, and notes what its kernels have met.
  Task<> inspect(const GpuBatch& batch, const Work& flight, Findings& findings);
  /// Whether tensors go through host memory. It is known after the first launch.
  bool is_staged() const { return staged_; }

 private:
  /// Where this rank stands among the set's hosts.
  struct Hosts {
    int ranks_each = 0;  ///< 0 if they differ.
    std::vector<int> within;
    std::vector<int> between;
  };

  template <class Step>
  std::optional<Error> problem_with(Step step) const;
  /// Each of these returns the same on every member: why they cannot go on, or nothing.
  Task<std::optional<Error>> prepare(const GpuBatch& batch);
  Task<std::optional<Error>> agree_on_buffer();
  Task<std::optional<Error>> start(std::optional<Error> problem);
  Task<std::optional<Error>> start_communicators();
  /// Unless it is there already.
  Task<std::optional<Error>> start_communicator(std::shared_ptr<NcclCommunicator>& communicator,
                                                std::span<const int> part);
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
  Task<> enqueue(std::span<const Plan> plans, const Work& flight);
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
