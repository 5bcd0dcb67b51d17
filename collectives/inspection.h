// Looks for NaNs and Infs in values that an algorithm has at hand, for a plan that has findings.
// The values have the wire type, and `place` says which of the tensors' positions they stand for.
#pragma once

#include "collectives/plan.h"

namespace roundel {

void inspect_input(const Plan& plan, const Stretch& place, const std::byte* values, int member);
/// Says whether all are finite.
bool inspect_result(const Plan& plan, const Stretch& place, const std::byte* values);

}  // namespace roundel
