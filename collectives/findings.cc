#include "collectives/findings.h"

#include "base/wire.h"
#include "collectives/plan.h"

namespace roundel {

void Findings::record(std::uint32_t operand, Suspect suspect) {
  std::set<Suspect>& suspects = cases_[operand].suspects;
  suspects.insert(suspect);
  if (suspects.size() > kMostSuspects) suspects.erase(std::prev(suspects.end()));
}

std::string Findings::encode() const {
  Writer writer;
  for (const auto& [operand, found] : cases_) {
    writer.put(operand).put(found.spoils_result);
    writer.put(static_cast<std::uint8_t>(found.suspects.size()));
    for (const Suspect& suspect : found.suspects) writer.put(suspect.cause).put(suspect.member);
  }
  return writer.bytes();
}

void Findings::merge(std::string_view encoded) {
  for (Reader reader(encoded); !reader.done();) {
    const auto operand = reader.get<std::uint32_t>();
    if (reader.get<std::uint8_t>() != 0) note_result(operand);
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
      plan.findings->record(piece.operand, {plan.wire() == plan.scalar() ? input : cast, member});
    } else if (const double factor = plan.reduction.prescale;
               factor != 1 && !all_finite(plan.wire(), part, count, factor)) {
      plan.findings->record(piece.operand, {prescale, member});
    }
  };
  positions.sequence->for_each(positions.start, positions.count, inspect);
}

bool inspect_result(const Plan& plan, const SequenceRange& positions, const std::byte* values) {
  bool is_finite = true;
  const auto inspect = [&](const Piece& piece, std::int64_t at, std::int64_t count) {
    if (all_finite(plan.wire(), values + plan.bytes(at - positions.start), count)) return;
    plan.findings->note_result(piece.operand);
    is_finite = false;
  };
  positions.sequence->for_each(positions.start, positions.count, inspect);
  return is_finite;
}

}  // namespace roundel
