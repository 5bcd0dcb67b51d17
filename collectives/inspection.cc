#include "collectives/inspection.h"

namespace roundel {

void inspect_input(const Plan& plan, const Stretch& place, const std::byte* values, int member) {
  using enum NonFinite::Cause;
  const auto inspect = [&](const Piece& piece, std::int64_t at, std::int64_t count) {
    const std::byte* part = values + plan.bytes(at - place.start);
    if (!all_finite(plan.wire(), part, count)) {
      // If it was not finite before a cast either, the member itself has noted that.
      plan.findings->note(piece.operand, {plan.wire() == plan.scalar() ? input : cast, member});
    } else if (const double factor = plan.reduction.prescale;
               factor != 1 && !all_finite(plan.wire(), part, count, factor)) {
      plan.findings->note(piece.operand, {prescale, member});
    }
  };
  place.sequence->for_each(place.start, place.count, inspect);
}

bool inspect_result(const Plan& plan, const Stretch& place, const std::byte* values) {
  bool is_finite = true;
  const auto inspect = [&](const Piece& piece, std::int64_t at, std::int64_t count) {
    if (all_finite(plan.wire(), values + plan.bytes(at - place.start), count)) return;
    plan.findings->note_result(piece.operand);
    is_finite = false;
  };
  place.sequence->for_each(place.start, place.count, inspect);
  return is_finite;
}

}  // namespace roundel
