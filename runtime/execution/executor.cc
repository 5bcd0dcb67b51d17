#include "runtime/execution/executor.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/printable.h"
#include "collectives/dispatch.h"
#include "collectives/messages.h"
#include "runtime/ops/row_counts.h"
#include "runtime/ops/validation.h"

namespace roundel {
namespace {

bool is_fusable(const Match& match) {
  const Collective collective = match.signature->collective;
  return match.refusal.empty() && collective != Collective::barrier &&
         !has_variable_rows(collective) && !match.signature->is_bucket;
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
  const std::string first = batch[0].label();
  return batch.size() == 1 ? first
                           : fmt::format("{} (fused with {} more)", first, batch.size() - 1);
}

std::size_t operand_count(std::span<const Match> batch) {
  std::size_t count = 0;
  for (const Match& match : batch) count += match.signature->tensors.size();
  return count;
}

/// Each list holds ranks and their labels. The result keeps the first few labels that differ.
std::string merge_labels(std::string_view lower, std::string_view upper) {
  constexpr std::size_t kMostLabels = 3;
  std::vector<std::string_view> kept;
  Writer merged;
  for (const std::string_view list : {lower, upper}) {
    for (Reader reader(list); !reader.done() && kept.size() < kMostLabels;) {
      const int rank = reader.get<int>();
      const std::string_view label = reader.get_text();
      if (std::ranges::count(kept, label) > 0) continue;
      kept.push_back(label);
      merged.put(rank).put_text(label);
    }
  }
  return merged.bytes();
}

}  // namespace

Task<> Executor::run(std::span<Match> ready) {
  const std::size_t count = ready.size();
  while (!ready.empty()) {
    operations_run_ = count - ready.size();
    const std::span<Match> batch = ready.first(batch_size(ready));
    ready = ready.subspan(batch.size());
    const Signature& signature = *batch[0].signature;
    if (!batch[0].refusal.empty()) {
      const std::string message = co_await explain_refusal(batch[0]);
      const Error refusal(ErrorCode::mismatch, message);
      context_.registry.finish(take(batch), &refusal);
      continue;
    }
    if (batch[0].local != nullptr && batch[0].local->payloads) {
      context_.registry.finish(take(batch), nullptr);  // Negotiation has delivered the payloads.
      continue;
    }

    std::vector<std::string> encoded_counts;
    if (has_variable_rows(signature.collective))
      encoded_counts = co_await share_row_counts(batch[0]);
    const std::vector<std::string_view> row_counts(encoded_counts.begin(), encoded_counts.end());
    NanReport* nan_report = nan_check_.nan_report_for(batch);
    const std::span<const Plan> plans = planner_.plan(batch, row_counts, nan_report);
    context_.diagnostics.begin_transfer(batch);
    if (signature.on_gpu) {
      co_await run_on_gpu(batch, plans, nan_report);
      continue;
    }
    for (const Plan& plan : plans) {
      if (context_.log.shows(LogLevel::trace)) {
        context_.log(LogLevel::trace, "{}: {} bytes of {} by {} over {}", label_of(batch),
                     plan.bytes(plan.longest), name_of(plan.wire()),
                     cpu_algorithm_name(comm_, plan),
                     comm_.spans_hosts() ? context_.transport.between_hosts()
                                         : context_.transport.within_hosts());
      }
      co_await run_on_cpu(comm_, plan);
    }
    if (nan_report != nullptr) {
      co_await nan_check_.merge_reports();
      nan_check_.apply_report(batch);
    }
    context_.diagnostics.end_transfer(batch);
    context_.registry.finish(take(batch), nullptr);
  }
  operations_run_ = 0;
}

// Labels are not announced, so they take an exchange of their own. A name says enough without one.
Task<std::string> Executor::explain_refusal(const Match& match) {
  std::string message = match.refusal;
  if (!match.signature->name.empty()) co_return message;
  Writer own;
  if (match.local != nullptr && !match.local->request.label.empty()) {
    own.put(context_.transport.topology().rank).put_text(label_suffix(match.local->request.label));
  }
  const Merge merge = merge_labels;
  const std::string labels = co_await merge_messages(comm_, own.bytes(), merge);
  for (Reader reader(labels); !reader.done();) {
    const int rank = reader.get<int>();
    message += fmt::format("; rank {} has labelled it{}", rank, printable(reader.get_text(), true));
  }
  co_return message;
}

// Only neighbours are fused, so operations still take effect in the order in which they became
// ready.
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

Task<std::vector<std::string>> Executor::share_row_counts(const Match& match) {
  Writer own;
  if (match.local != nullptr) {
    write_row_counts(match.local->request, context_.transport.topology().rank, comm_.size(), own);
  }
  return allgather_messages(comm_.control_channel(), own.bytes());
}

Task<> Executor::run_on_gpu(std::span<Match> batch, std::span<const Plan> plans,
                            NanReport* nan_report) {
  if (!gpu_comm_) {
    gpu_comm_ = std::make_unique<GpuCommunicator>(context_.gpu, context_.transport,
                                                  context_.settings, context_.log, comm_);
  }
  GpuBatch work{.plans = plans, .label = label_of(batch)};
  if (nan_report != nullptr) work.checked_operands = operand_count(batch);
  for (const Match& match : batch) {
    if (match.local == nullptr) continue;
    if (!work.problem) work.problem = match.local->error;
    // The launch gives every rank the same error, which replaces this one.
    match.local->error.reset();
    work.inputs_ready.push_back(std::move(match.local->inputs_ready));
  }

  const GpuLaunch launch = co_await gpu_comm_->launch(work);
  context_.diagnostics.end_transfer(batch);
  if (launch.refusal) {
    context_.registry.finish(take(batch), &*launch.refusal);
    co_return;
  }
  if (batch[0].signature->compression == Compression::int8) warn_unless_quantized(plans);
  for (const Match& match : batch) {
    if (match.local != nullptr) match.local->done = launch.work->done;
  }
  // Merging the reports is a collective, and must run at the same point on all members. So a
  // checked reduction waits for the device here.
  if (nan_report != nullptr) {
    co_await gpu_comm_->inspect(work, *launch.work, *nan_report);
    co_await nan_check_.merge_reports();
    nan_check_.apply_report(batch);
    context_.registry.finish(take(batch), nullptr);
    co_return;
  }
  const std::span<Operation* const> operations = take(batch);
  launch.work->on_complete = [&registry = context_.registry, operations = taken_](
                                 const Error* error) { registry.finish(operations, error); };
  context_.registry.mark_launched(operations);
}

void Executor::warn_unless_quantized(std::span<const Plan> plans) {
  const bool is_staged = gpu_comm_->is_staged();
  const auto is_cast = [&](const Plan& plan) {
    if (plan.compression == Compression::int8) return is_staged;
    return plan.scalar() == DType::float32 && plan.wire() == DType::bfloat16;
  };
  if (comm_.rank() != 0 || has_warned_of_int8_ || std::ranges::none_of(plans, is_cast)) return;
  has_warned_of_int8_ = true;
  context_.log(
      LogLevel::warning,
      "CUDA tensors travel as bf16 and not as int8, without error feedback, because {}",
      is_staged ? "they go through host memory" : "the hosts have unequal numbers of ranks");
}

std::span<Operation* const> Executor::take(std::span<Match> batch) {
  taken_.clear();
  for (Match& match : batch) {
    if (match.local != nullptr) taken_.push_back(std::exchange(match.local, nullptr));
  }
  return taken_;
}

}  // namespace roundel
