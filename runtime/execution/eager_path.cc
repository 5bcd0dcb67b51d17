#include "runtime/execution/eager_path.h"

#include "base/dtype.h"
#include "collectives/dispatch.h"
#include "collectives/local/algorithms.h"
#include "runtime/ops/row_counts.h"
#include "runtime/ops/validation.h"

namespace roundel {
namespace {

/// Whether each member gets different rows of an input.
bool splits_rows(Collective collective) {
  return collective == Collective::alltoall || collective == Collective::scatter ||
         collective == Collective::reducescatter;
}

/// Whether any other rank needs this one's input.
bool has_something_to_send(const Request& request, int rank) {
  switch (request.collective) {
    case Collective::broadcast:
    case Collective::scatter: return request.root == rank;
    case Collective::gather: return request.root != rank;
    default: return request.collective != Collective::receive;
  }
}

std::int64_t bytes_per_row(DType dtype, const Dims& shape) {
  return element_count(shape, 1) * static_cast<std::int64_t>(size_of(dtype));
}

}  // namespace

bool EagerPath::is_eager(const Operation& operation) const {
  const Request& request = operation.request;
  if (request.operands.size() != 1 || operation.on_gpu() ||
      request.compression != Compression::none || !is_contiguous(request.operands[0].input)) {
    return false;
  }
  const Collective collective = request.collective;
  if (collective == Collective::allreduce || collective == Collective::reduce) {
    return is_eager_allreduce(comm_, operation.bytes, request.operands[0].input.dtype, request.op);
  }
  // Each member sees a different result, so the NaN check would need another exchange.
  if (collective == Collective::reducescatter && nan_check_.checks(request)) return false;
  const bool is_for_all = collective != Collective::gather && !splits_rows(collective);
  return is_eager_move(comm_, operation.bytes, is_for_all);
}

const EagerPayload* EagerPath::pack(const Operation& operation) {
  if (!is_eager(operation)) return nullptr;
  const Request& request = operation.request;
  const int rank = context_.transport.topology().rank;
  payload_ = {.request = &request};
  if (has_variable_rows(request.collective)) {
    own_row_counts_.clear();
    write_row_counts(request, rank, comm_.size(), own_row_counts_);
    payload_.row_counts = own_row_counts_.view();
  }
  if (!has_something_to_send(request, rank)) return &payload_;
  const Tensor& input = request.operands[0].input;
  payload_.head = {static_cast<const std::byte*>(input.data),
                   static_cast<std::size_t>(operation.bytes)};
  if (splits_rows(request.collective)) {
    const auto bytes_for = [&](int member) {
      return rows_for_member(request, 0, member, comm_.size()) *
             bytes_per_row(input.dtype, input.shape);
    };
    std::int64_t before = 0;
    for (int member = 0; member < comm_.rank(); ++member) before += bytes_for(member);
    payload_.tail = payload_.head.subspan(before + bytes_for(comm_.rank()));
    payload_.head = payload_.head.first(before);
  }
  return &payload_;
}

const Plan& EagerPath::plan_for(const Match& match, NanReport* nan_report) {
  if (has_variable_rows(match.signature->collective)) {
    for (int local_rank = 0; local_rank < comm_.size(); ++local_rank)
      row_counts_[local_rank] = exchange_.row_counts(local_rank);
  }
  return planner_.plan({&match, 1}, row_counts_, nan_report)[0];
}

Sources EagerPath::find_parts(const Signature& signature) {
  for (int from = 0; from < comm_.size(); ++from) parts_[from] = exchange_.input(from);
  if (!splits_rows(signature.collective)) return parts_;
  const TensorMeta& meta = signature.tensors[0];
  const std::int64_t row = bytes_per_row(meta.dtype, meta.shape);
  const RowCounts counts(signature.collective, 0, row_counts_);
  for (int from = 0; from < comm_.size(); ++from) {
    if (from == comm_.rank()) continue;
    for (int to = 0; to < comm_.rank(); ++to) {
      if (to == from) continue;  // A payload leaves out its sender's own share.
      parts_[from] += row * (has_variable_rows(signature.collective)
                                 ? counts.sent(0, from, to)
                                 : even_share(meta.shape[0], to, comm_.size()));
    }
  }
  return parts_;
}

bool EagerPath::run(Match& match) {
  const std::span batch(&match, 1);
  const Signature& signature = *match.signature;
  const TensorMeta& meta = signature.tensors[0];
  NanReport* nan_report = nan_check_.nan_report_for(batch);
  if (comm_.spans_hosts() && nan_report != nullptr &&
      !all_finite(scalar_type(meta.dtype), exchange_.result().data(), meta.scalars)) {
    return false;
  }
  context_.diagnostics.begin_transfer(batch);
  write_output(match, nan_report);
  nan_check_.apply_report(batch);
  context_.diagnostics.end_transfer(batch);
  Operation* const operation = std::exchange(match.local, nullptr);
  context_.registry.finish({&operation, 1}, nullptr);
  return true;
}

// A tensor of zero bytes can have so many rows that planning throws, and only the engine handles
// that.
bool EagerPath::suits_fast_path(const Operation& operation) const {
  const Request& request = operation.request;
  const Hooks& hooks = request.hooks;
  return operation.bytes > 0 && !hooks.input_ready && !hooks.allocate_output && !hooks.completed &&
         !nan_check_.checks(request) && !context_.log.shows(LogLevel::trace);
}

void EagerPath::write_output(const Match& match, NanReport* nan_report) {
  const Signature& signature = *match.signature;
  const Request& request = match.local->request;
  const auto& [input, output] = request.operands[0];
  const bool is_traced = context_.log.shows(LogLevel::trace);
  // The commonest case needs no plan, which saves a good part of a small call's time.
  if (request.collective == Collective::allreduce && output && is_contiguous(*output) &&
      input.dtype != DType::boolean && !comm_.spans_hosts() && nan_report == nullptr &&
      !is_traced) {
    find_parts(signature);
    parts_[comm_.rank()] = static_cast<const std::byte*>(input.data);
    reduce(scalar_type(input.dtype),
           {request.op, request.prescale, request.postscale, comm_.size()}, parts_,
           signature.tensors[0].scalars, static_cast<std::byte*>(output->data));
    return;
  }
  const Plan& plan = plan_for(match, nan_report);
  if (is_traced) {
    context_.log(LogLevel::trace, "{}: {} bytes of {} by {}, with the negotiation", match.label(),
                 plan.bytes(plan.longest), name_of(plan.wire()), cpu_algorithm_name(comm_, plan));
  }
  if (comm_.spans_hosts()) {
    plan.receives[0].write(0, plan.longest, exchange_.result().data());
  } else {
    finish_from_parts(comm_.local(), plan, find_parts(signature));
  }
}

}  // namespace roundel
