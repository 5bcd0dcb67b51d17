#include "runtime/execution/nan_check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/dtype.h"
#include "collectives/messages.h"
#include "runtime/ops/validation.h"

namespace roundel {
namespace {

/// One bad step affects hundreds of gradients, and the next step is likely to be bad too.
constexpr std::chrono::minutes kBetweenFiniteWarnings{1};

std::string format_rank_list(std::span<const int> ranks) {
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  const bool may_be_more = ranks.size() == NanReport::kMaxBadInputs;
  return fmt::format("ranks {} and {}", fmt::join(ranks.first(ranks.size() - 1), ", "),
                     may_be_more ? "others" : std::to_string(ranks.back()));
}

std::string explain_cause(NonFinite::Cause cause, std::span<const int> ranks,
                          const Signature& signature, std::string_view wire) {
  switch (cause) {
    case NonFinite::Cause::input:
      return fmt::format("the input of {} holds a NaN or Inf", format_rank_list(ranks));
    case NonFinite::Cause::cast:
      return fmt::format(
          "the input of {} is finite, but overflowed when it was compressed to {}; scale it down, "
          "or use a wider type",
          format_rank_list(ranks), wire);
    case NonFinite::Cause::prescale:
      return fmt::format("the input of {} is finite, but overflowed {} when it was prescaled by {}",
                         format_rank_list(ranks), wire, signature.prescale);
    case NonFinite::Cause::overflow: break;
  }
  return fmt::format(
      "all inputs are finite, but their {}{} overflowed {}; scale them down, or use a wider type",
      name_of(signature.op),
      signature.postscale == 1 ? "" : fmt::format(", postscaled by {},", signature.postscale),
      wire);
}

std::string label_of_operand(const Match& match, std::size_t operand) {
  const Signature& signature = *match.signature;
  if (match.local != nullptr && match.local->bucket_names) {
    return fmt::format("{} '{}'", name_of(signature.collective),
                       (*match.local->bucket_names)[operand]);
  }
  if (signature.tensors.size() == 1) return match.label();
  return fmt::format("tensor {} of {}", operand, match.label());
}

}  // namespace

OnNonFinite NanCheck::resolve(OnNonFinite requested) const {
  if (requested != OnNonFinite::as_configured) return requested;
  if (context_.settings.check_finite == FiniteCheck::off) return OnNonFinite::ignore;
  return context_.settings.check_finite == FiniteCheck::warn ? OnNonFinite::warn
                                                             : OnNonFinite::raise;
}

bool NanCheck::checks(const Request& request) const {
  return reduces(request.collective) && resolve(request.on_non_finite) != OnNonFinite::ignore &&
         is_float(scalar_type(request.operands[0].input.dtype));
}

// The operations of a batch differ only in their tensors, so the first one's options apply to all.
NanReport* NanCheck::nan_report_for(std::span<const Match> batch) {
  const Signature& first = *batch[0].signature;
  if (resolve(first.on_non_finite) == OnNonFinite::ignore || !reduces(first.collective)) {
    return nullptr;
  }
  for (const Match& match : batch) {
    for (const TensorMeta& meta : match.signature->tensors) {
      if (is_float(scalar_type(meta.dtype))) return &nan_report_;
    }
  }
  return nullptr;
}

Task<> NanCheck::merge_reports() {
  const Merge pool = [](std::string_view lower, std::string_view upper) {
    NanReport both(0);
    both.merge(lower);
    both.merge(upper);
    return both.encode();
  };
  const std::string all = co_await merge_messages(comm_, nan_report_.encode(), pool);
  nan_report_.merge(all);
}

void NanCheck::apply_report(std::span<const Match> batch) {
  const auto& by_operand = nan_report_.by_operand();
  if (by_operand.empty()) return;
  std::uint32_t end = 0;
  for (const Match& match : batch) {
    const std::uint32_t first = std::exchange(end, end + match.signature->tensors.size());
    const auto last = by_operand.lower_bound(end);
    const auto first_bad = std::find_if(by_operand.lower_bound(first), last, [](const auto& entry) {
      return entry.second.is_result_bad;
    });
    if (first_bad == last) continue;
    act_on(match, diagnose(match, first_bad->first - first, first_bad->second));
  }
  nan_report_.clear();
}

NonFinite NanCheck::diagnose(const Match& match, std::size_t operand,
                             const NanReport::Entry& found) const {
  const Signature& signature = *match.signature;
  NonFinite verdict{.operand = operand};
  if (!found.bad_inputs.empty()) verdict.cause = found.bad_inputs.begin()->cause;
  std::vector<int> ranks;
  for (const auto [cause, member] : found.bad_inputs) {
    if (cause == verdict.cause) ranks.push_back(comm_.key().members[member]);
  }
  if (!ranks.empty()) verdict.rank = ranks[0];
  const DType wire = wire_type(signature.tensors[operand].dtype,
                               comm_.spans_hosts() ? signature.compression : Compression::none);
  verdict.message = fmt::format("{} is not finite: {}", label_of_operand(match, operand),
                                explain_cause(verdict.cause, ranks, signature, name_of(wire)));
  return verdict;
}

void NanCheck::act_on(const Match& match, NonFinite verdict) {
  const OnNonFinite action = resolve(match.signature->on_non_finite);
  // A rank that has joined has no operation that could fail.
  const bool can_raise = match.local != nullptr;
  if (action == OnNonFinite::warn || (action == OnNonFinite::raise && !can_raise)) warn(verdict);
  if (!can_raise) return;
  if (action == OnNonFinite::raise && !match.local->error) {
    match.local->error.emplace(ErrorCode::non_finite, verdict.message);
  }
  match.local->non_finite = std::make_unique<NonFinite>(std::move(verdict));
}

void NanCheck::warn(const NonFinite& verdict) {
  const Clock::time_point now = Clock::now();
  if (now < next_warning_) {
    ++unreported_;
    return;
  }
  next_warning_ = now + kBetweenFiniteWarnings;
  const std::int64_t others = std::exchange(unreported_, 0);
  context_.log(LogLevel::warning, "{} ({})", verdict.message,
               others == 0 ? "at most one such warning a minute is shown"
                           : fmt::format("nor were {} more since the last warning", others));
}

}  // namespace roundel
