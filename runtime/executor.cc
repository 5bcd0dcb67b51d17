#include "runtime/executor.h"

#include "base/dtype.h"
#include "collectives/algorithms.h"
#include "collectives/dispatch.h"
#include "runtime/validation.h"

namespace roundel {
namespace {

bool is_fusable(const Match& match) {
  const Collective collective = match.signature->collective;
  return match.refusal.empty() && collective != Collective::barrier && !has_free_rows(collective);
}

bool are_alike(const Match& first, const Match& second) {
  const auto key = [](const Match& match) {
    const Signature& s = *match.signature;
    return std::tie(s.collective, s.op, s.prescale, s.postscale, s.compression, s.on_non_finite,
                    s.on_gpu, s.root, match.absent);
  };
  return key(first) == key(second);
}

std::string label_of(std::span<const Match> batch) {
  const std::string first = batch[0].signature->label();
  return batch.size() == 1 ? first
                           : fmt::format("{} (fused with {} more)", first, batch.size() - 1);
}

std::size_t operand_count(std::span<const Match> batch) {
  std::size_t count = 0;
  for (const Match& match : batch) count += match.signature->forms.size();
  return count;
}

}  // namespace

Task<> Executor::run(std::span<Match> ready) {
  while (!ready.empty()) {
    const std::span<Match> batch = ready.first(batch_size(ready));
    ready = ready.subspan(batch.size());
    const Signature& signature = *batch[0].signature;
    if (!batch[0].refusal.empty()) {
      const Error refusal(ErrorCode::mismatch, batch[0].refusal);
      context_.registry.finish(take(batch), &refusal);
      continue;
    }

    std::vector<std::string> row_counts;
    if (has_free_rows(signature.collective)) {
      row_counts = co_await allgather_messages(forum_, planner_.row_counts(batch[0]));
    }
    Findings* findings = guard_.findings_for(batch);
    const std::span<const Plan> plans = planner_.plan(batch, row_counts, findings);
    context_.journal.begin_transfer(group_, batch, plans);
    if (signature.on_gpu) {
      co_await run_on_gpu(batch, plans, findings);
      continue;
    }
    for (const Plan& plan : plans) {
      if (context_.log.shows(LogLevel::trace)) {
        context_.log(LogLevel::trace, "{}: {} bytes of {} by {} over {}", label_of(batch),
                     plan.bytes(plan.longest), name_of(plan.wire()),
                     cpu_algorithm_name(group_, plan),
                     group_.spans_hosts() ? context_.transport.between_hosts()
                                          : context_.transport.within_hosts());
      }
      co_await run_on_cpu(group_, plan);
    }
    if (findings != nullptr) {
      co_await guard_.confer();
      guard_.judge(batch);
    }
    context_.journal.end_transfer(group_, batch);
    context_.registry.finish(take(batch), nullptr);
  }
}

// Only neighbours are fused, so operations still take effect in the order in which they got ready.
std::size_t Executor::batch_size(std::span<const Match> ready) const {
  if (ready.size() == 1 || !is_fusable(ready[0])) return 1;
  std::int64_t bytes = ready[0].signature->bytes;
  std::size_t size = 1;
  for (; size < ready.size() && is_fusable(ready[size]) && are_alike(ready[0], ready[size]);
       ++size) {
    bytes += ready[size].signature->bytes;
    if (bytes >= context_.settings.fusion_bytes) break;
  }
  return size;
}

Task<> Executor::run_on_gpu(std::span<Match> batch, std::span<const Plan> plans,
                            Findings* findings) {
  if (!gpu_group_) {
    gpu_group_ = std::make_unique<GpuGroup>(context_.gpu, context_.transport, context_.settings,
                                            context_.log, group_);
  }
  GpuBatch work{.plans = plans, .label = label_of(batch)};
  if (findings != nullptr) work.checked_operands = operand_count(batch);
  for (const Match& match : batch) {
    if (match.local == nullptr) continue;
    if (!work.problem) work.problem = match.local->error;
    // Every rank is about to get the same error, which then takes this one's place.
    match.local->error.reset();
    work.inputs_ready.push_back(std::move(match.local->inputs_ready));
  }

  const GpuLaunch launch = co_await gpu_group_->launch(work);
  context_.journal.end_transfer(group_, batch);
  if (launch.refusal) {
    context_.registry.finish(take(batch), &*launch.refusal);
    co_return;
  }
  for (const Match& match : batch) {
    if (match.local != nullptr) match.local->done = launch.flight->done;
  }
  // The members can confer only at a place in their common order, so the team waits for the device.
  if (findings != nullptr) {
    co_await gpu_group_->inspect(work, *launch.flight, *findings);
    co_await guard_.confer();
    guard_.judge(batch);
    context_.registry.finish(take(batch), nullptr);
    co_return;
  }
  const std::span<Operation* const> operations = take(batch);
  launch.flight->landed = [&registry = context_.registry, operations = taken_](const Error* error) {
    registry.finish(operations, error);
  };
  context_.registry.mark_launched(operations);
}

bool Executor::can_piggyback(const Operation& operation) const {
  const Request& request = operation.request;
  return request.collective == Collective::allreduce && request.operands.size() == 1 &&
         !operation.on_gpu() && request.compression == Compression::none &&
         is_contiguous(request.operands[0].input) &&
         should_piggyback(group_, operation.bytes, request.operands[0].input.dtype, request.op);
}

bool Executor::run_piggybacked(Match& match, std::span<const std::byte> result) {
  const std::span batch(&match, 1);
  Findings* findings = guard_.findings_for(batch);
  const Form& form = match.signature->forms[0];
  if (group_.spans_hosts() && findings != nullptr &&
      !all_finite(scalar_type(form.dtype), result.data(), form.scalars)) {
    return false;
  }
  const Plan& plan = planner_.plan(batch, {}, findings)[0];
  if (context_.log.shows(LogLevel::trace)) {
    context_.log(LogLevel::trace, "{}: {} bytes of {} by {}, with the negotiation", label_of(batch),
                 plan.bytes(plan.longest), name_of(plan.wire()), cpu_algorithm_name(group_, plan));
  }
  context_.journal.begin_transfer(group_, batch, {&plan, 1});
  if (group_.spans_hosts()) {
    plan.receives[0].write(0, plan.longest, result.data());
  } else {
    reduce_piggybacked(group_.local(), plan);
  }
  guard_.judge(batch);
  context_.journal.end_transfer(group_, batch);
  context_.registry.finish(take(batch), nullptr);
  return true;
}

bool Executor::can_take_shortcut(const Operation& operation) const {
  if (!can_piggyback(operation) || context_.log.shows(LogLevel::trace)) return false;
  const Hooks& hooks = operation.request.hooks;
  const std::optional<Tensor>& output = operation.request.operands[0].output;
  return output && is_contiguous(*output) && output->dtype != DType::boolean &&
         !hooks.input_ready && !hooks.completed && !guard_.checks(operation.request);
}

void Executor::finish_shortcut(const Operation& operation) {
  for (int member = 0; member < forum_.size(); ++member) {
    sources_[member] = forum_.message(member).last(operation.bytes).data();
  }
  const Request& request = operation.request;
  sources_[forum_.rank()] = static_cast<const std::byte*>(request.operands[0].input.data);
  const Tensor& output = *request.operands[0].output;
  reduce(scalar_type(output.dtype),
         {request.op, request.prescale, request.postscale, forum_.size()}, sources_,
         element_count(output.shape) * scalars_per_element(output.dtype),
         static_cast<std::byte*>(output.data));
}

std::span<Operation* const> Executor::take(std::span<Match> batch) {
  taken_.clear();
  for (Match& match : batch) {
    if (match.local != nullptr) taken_.push_back(std::exchange(match.local, nullptr));
  }
  return taken_;
}

}  // namespace roundel
