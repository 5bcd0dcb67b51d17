#include "collectives/nan_report.h"

#include "base/wire.h"
#include "collectives/plan.h"

namespace roundel {

void NanReport::record(std::uint32_t operand, BadInput bad_input) {
  std::set<BadInput>& bad_inputs = by_operand_[operand].bad_inputs;
  bad_inputs.insert(bad_input);
  if (bad_inputs.size() > kMaxBadInputs) bad_inputs.erase(std::prev(bad_inputs.end()));
}

std::string NanReport::encode() const {
  Writer writer;
  for (const auto& [operand, found] : by_operand_) {
    writer.put(operand).put(found.is_result_bad);
    writer.put(static_cast<std::uint8_t>(found.bad_inputs.size()));
    for (const BadInput& bad_input : found.bad_inputs)
      writer.put(bad_input.cause).put(bad_input.member);
  }
  return writer.bytes();
}

void NanReport::merge(std::string_view encoded) {
  for (Reader reader(encoded); !reader.done();) {
    const auto operand = reader.get<std::uint32_t>();
    if (reader.get<std::uint8_t>() != 0) record_result(operand);
    for (int left = reader.get<std::uint8_t>(); left > 0; --left) {
      record(operand, {reader.get<NonFinite::Cause>(), reader.get<int>()});
    }
  }
}

void inspect_input(const Plan& plan, const SequenceRange& positions, const std::byte* values,
                   int member) {
  using enum NonFinite::Cause;
  const auto inspect = [&](const Piece& piece, std::int64_t at, std::int64_t count) {
    const std::byte* part = values + plan.bytes(at - positions.start);
    if (!all_finite(plan.wire(), part, count)) {
      // If the value was not finite before the cast either, its member has reported that.
      plan.nan_report->record(piece.operand, {plan.wire() == plan.scalar() ? input : cast, member});
    } else if (const double factor = plan.reduction.prescale;
               factor != 1 && !all_finite(plan.wire(), part, count, factor)) {
      plan.nan_report->record(piece.operand, {prescale, member});
    }
  };
  positions.sequence->for_each(positions.start, positions.count, inspect);
}

bool inspect_result(const Plan& plan, const SequenceRange& positions, const std::byte* values) {
  bool is_finite = true;
  const auto inspect = [&](const Piece& piece, std::int64_t at, std::int64_t count) {
    if (all_finite(plan.wire(), values + plan.bytes(at - positions.start), count)) return;
    plan.nan_report->record_result(piece.operand);
    is_finite = false;
  };
  positions.sequence->for_each(positions.start, positions.count, inspect);
  return is_finite;
}

}  // namespace roundel
