#include "collectives/cuda/gpu_communicator.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/wire.h"
#include "collectives/cuda/agreement.h"
#include "collectives/cuda/gpu_member.h"
#include "collectives/cuda/nccl_startup.h"
#include "collectives/cuda/window.h"
#include "collectives/selector.h"

namespace roundel {
namespace {

bool is_compressed(const Plan& plan) { return plan.compression != Compression::none; }

}  // namespace

GpuCommunicator::GpuCommunicator(Gpu& gpu, Transport& transport, const Settings& settings,
                                 const Log& log, Communicator& comm)
    : gpu_(gpu),
      transport_(transport),
      settings_(settings),
      log_(log),
      comm_(comm),
      control_channel_(comm.control_channel()),
      key_(comm.key()),
      rank_(transport.topology().rank),
      allreduce_(&choose_gpu_allreduce(settings, comm.size(), 1)) {
  const std::vector<std::vector<int>> hosts = transport.topology().by_host(key_.members);
  const auto differs = [&](const auto& host) { return host.size() != hosts[0].size(); };
  const bool is_pair = key_.tag < ChannelKey::kFirstFreeTag;
  if (is_pair || std::any_of(hosts.begin(), hosts.end(), differs)) return;
  hosts_.ranks_each = static_cast<int>(hosts[0].size());
  hosts_.local = *std::find_if(hosts.begin(), hosts.end(),
                               [&](const auto& host) { return index_of(host, rank_) >= 0; });
  for (const auto& host : hosts) hosts_.cross.push_back(host[index_of(hosts_.local, rank_)]);
  std::sort(hosts_.cross.begin(), hosts_.cross.end());
  allreduce_ = &choose_gpu_allreduce(settings, comm.size(), static_cast<int>(hosts.size()));
}

template <class Step>
std::optional<Error> GpuCommunicator::catch_error(Step step) const {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    return on_rank(rank_, error);
  }
}

Task<GpuLaunch> GpuCommunicator::launch(const GpuBatch& batch) {
  const auto turn = co_await gpu_.launch_order().take_turn(comm_);
  const std::optional<Error> refusal = co_await prepare(batch);
  if (refusal) co_return GpuLaunch{nullptr, refusal};

  try {
    Device& device = gpu_.open_any();
    for (const Event& ready : batch.inputs_ready) device.api().wait(device.stream(), ready.get());
    Work& work = gpu_.tracker().begin({batch.label, batch.checked_operands});
    work.communicators = {comms_.all, comms_.local, comms_.cross};
    std::erase(work.communicators, nullptr);
    co_await enqueue(batch.plans, work);
    gpu_.tracker().end(work);
    co_return GpuLaunch{&work, std::nullopt};
  } catch (const Error& error) {
    if (error.code() == ErrorCode::peer_lost) throw;
    gpu_.tracker().check_health(batch.label);
    fail(error.code(), "launching {} failed on rank {}: {}", batch.label, rank_, error.what());
  }
}

Task<> GpuCommunicator::inspect(const GpuBatch& batch, const Work& work, NanReport& nan_report) {
  using enum NonFinite::Cause;
  const fusion::Flags* inputs = work.non_finite;
  const fusion::Flags* results = inputs + batch.checked_operands;
  const std::uint64_t number = work.number;  // Copied, since completion destroys `work`.
  co_await until([this, number] { return gpu_.tracker().has_completed(number); });
  for (const Plan& plan : batch.plans) {
    const NonFinite::Cause conversion = plan.wire() == plan.scalar() ? prescale : cast;
    for (const Sequence& sequence : plan.sends) {
      for (const Piece& piece : sequence.pieces()) {
        const auto [before, after] = inputs[piece.operand];
        if (after != 0) nan_report.record_own(piece.operand, before != 0 ? input : conversion);
        if (results[piece.operand].after != 0) nan_report.record_result(piece.operand);
      }
    }
  }
}

Task<std::optional<Error>> GpuCommunicator::prepare(const GpuBatch& batch) {
  std::optional<Error> problem = catch_error([&] {
    gpu_.open_any();
    gpu_.tracker().check_health(batch.label);
    if (batch.problem) throw Error(*batch.problem);
  });
  if (!started_) {
    problem = co_await start(problem);
    if (problem) co_return problem;
  }
  const bool is_on_host =
      std::ranges::any_of(batch.plans, [this](const Plan& plan) { return runs_on_host(plan); });
  if (!problem && (is_on_host || comms_.cross_on_cpu)) {
    problem = catch_error([&] { gpu_.open_any().staging(); });
  }

  // One letter for each plan says whether this rank can run it in place. The members AND them.
  const bool is_checked = batch.checked_operands > 0;
  std::string own;
  for (const Plan& plan : batch.plans) own += !is_checked && Window::in_place(plan) ? 'y' : 'n';
  const Merge both_can = [](std::string_view lower, std::string_view upper) {
    std::string both(lower);
    for (std::size_t i = 0; i < both.size(); ++i) both[i] = upper.at(i) == 'y' ? lower[i] : 'n';
    return both;
  };
  const Agreement agreement = co_await agree_on_one(comm_, problem, own, both_can);
  if (agreement.problem) co_return agreement.problem;
  in_place_.clear();
  bool needs_buffer = false;
  for (const Plan& plan : batch.plans) {
    in_place_.push_back(agreement.statements[0][in_place_.size()] == 'y');
    needs_buffer |= !in_place_.back() || is_hierarchical(plan);
  }
  // Compression needs the local and cross communicators, which are created at its first use.
  if (!staged_ && std::ranges::any_of(batch.plans, is_compressed)) {
    needs_buffer = true;
    if (hosts_.ranks_each > 1) problem = co_await start_communicator(comms_.local, hosts_.local);
    if (hosts_.ranks_each > 1 && !problem) {
      problem = co_await start_communicator(comms_.cross, hosts_.cross);
    }
  }
  if (!problem && needs_buffer && !is_on_host && buffer_.empty()) {
    problem = co_await agree_on_buffer();
  }
  co_return problem;
}

Task<std::optional<Error>> GpuCommunicator::agree_on_buffer() {
  const std::int64_t wanted = std::max(settings_.fusion_bytes, Device::kSmallestBuffer);
  std::span<std::byte> own;
  const auto problem = catch_error([&] { own = gpu_.open_any().fusion_buffer(wanted); });
  Writer size;
  size.put(own.size());
  const Agreement agreement = co_await agree(control_channel_, problem, size.bytes());
  if (agreement.problem) co_return agreement.problem;
  buffer_ = own;
  for (const std::string& statement : agreement.statements) {
    buffer_ = buffer_.first(std::min(buffer_.size(), Reader(statement).get<std::size_t>()));
  }
  if (std::ssize(own) < wanted) {
    const Device& device = gpu_.open_any();
    log_(LogLevel::warning,
         "GPU {} ({}) had no room for a fusion buffer of {} bytes, and has {} free now; all "
         "ranks go on with one of {} bytes",
         device.index(), device.info().name, wanted, device.api().free_bytes(), buffer_.size());
  }
  co_return std::nullopt;
}

Task<std::optional<Error>> GpuCommunicator::start(std::optional<Error> problem) {
  std::string description;
  if (!problem) {
    description = GpuMember::of_this_rank(gpu_, gpu_.open_any(), transport_.topology()).encode();
  }
  const Agreement agreement = co_await agree(control_channel_, problem, description);
  if (agreement.problem) co_return agreement.problem;

  std::vector<GpuMember> members(agreement.statements.size());
  std::transform(agreement.statements.begin(), agreement.statements.end(), members.begin(),
                 GpuMember::decode);
  const std::optional<std::string> mixed = find_mixed_models(members);
  if (control_channel_.rank() == 0) {
    log_(LogLevel::info, "{}", describe_gpus(members));
    if (mixed) log_(LogLevel::warning, "{}; the slowest sets the pace", *mixed);
  }

  std::optional<Error> obstacle;
  if (settings_.gpu_backend == GpuBackendChoice::host) {
    staged_ = true;
  } else if (const std::optional<std::string> known = find_nccl_obstacle(members)) {
    obstacle.emplace(ErrorCode::device, *known);
  } else {
    obstacle = co_await start_communicators();
    if (obstacle && mixed)
      obstacle = make_error(ErrorCode::device, "{}. Also, {}", obstacle->what(), *mixed);
  }
  if (obstacle) obstacle = fall_back(*obstacle);
  started_ = !obstacle;
  co_return obstacle;
}

Task<std::optional<Error>> GpuCommunicator::start_communicators() {
  using enum GpuFunction::CrossStage;
  std::optional<Error> problem = co_await start_communicator(comms_.all, key_.members);
  if (!problem && allreduce().cross_stage != none) {
    problem = co_await start_communicator(comms_.local, hosts_.local);
  }
  if (!problem && allreduce().cross_stage == nccl) {
    problem = co_await start_communicator(comms_.cross, hosts_.cross);
  }
  if (problem) {
    comms_.all = comms_.local = comms_.cross = nullptr;
    co_return problem;
  }
  if (allreduce().cross_stage == host) {
    comms_.cross_on_cpu =
        std::make_unique<Communicator>(transport_, comm_.selector(), settings_,
                                       ChannelKey{key_.tag + 1, hosts_.cross, key_.reuses});
  }
  co_return std::nullopt;
}

Task<std::optional<Error>> GpuCommunicator::start_communicator(
    std::shared_ptr<NcclCommunicator>& communicator, std::span<const int> part) {
  if (communicator) co_return std::nullopt;
  const NcclStart result =
      co_await start_nccl(gpu_, control_channel_, key_, part, settings_.start_timeout);
  communicator = result.communicator;
  co_return result.problem;
}

std::optional<Error> GpuCommunicator::fall_back(const Error& obstacle) {
  // The program can free memory and retry, which is better than staying on the slow path.
  if (obstacle.code() == ErrorCode::out_of_memory) return obstacle;
  if (settings_.gpu_backend == GpuBackendChoice::nccl) {
    return make_error(obstacle.code(), "ROUNDEL_GPU_BACKEND is nccl, but {}", obstacle.what());
  }
  staged_ = true;
  if (gpu_.is_first_fallback() && control_channel_.rank() == 0) {
    log_(LogLevel::warning, "CUDA tensors go through host memory, which is slower, because {}",
         obstacle.what());
  }
  return std::nullopt;
}

std::string_view GpuCommunicator::route_of(const Plan& plan) const {
  if (runs_on_host(plan)) return "host memory";
  if (is_compressed(plan)) return name_of(plan.compression);
  return is_hierarchical(plan) ? allreduce_->name : "flat NCCL";
}

Task<> GpuCommunicator::enqueue(std::span<const Plan> plans, const Work& work) {
  Device& device = gpu_.open_any();
  for (std::size_t index = 0; index < plans.size(); ++index) {
    const Plan& plan = plans[index];
    if (plan.longest == 0) continue;
    const Packer packer(device.api(), device.stream(), plan, work.non_finite,
                        work.checked_operands);
    const GpuJob job{device, plan, packer, in_place_[index], buffer_};
    log_(LogLevel::trace, "{}: {} bytes by {}, {}", work.label, plan.bytes(plan.longest),
         route_of(plan),
         job.in_place && !runs_on_host(plan) && !is_compressed(plan) ? "in place" : "packed");
    co_await run(job);
  }
}

Task<> GpuCommunicator::run(const GpuJob& job) {
  if (job.plan.reduction.op == ReduceOp::adasum) return run_staged_adasum(job, comm_);
  if (staged_) return run_staged(job, comm_);
  if (is_compressed(job.plan)) {
    return hosts_.ranks_each > 1 ? allreduce_compressed(job, comms_.local.get(), *comms_.cross)
                                 : allreduce_compressed(job, nullptr, *comms_.all);
  }
  return job.plan.pattern == Pattern::allreduce ? allreduce().enqueue(job, comms_)
                                                : run_flat(job, comms_);
}

}  // namespace roundel
