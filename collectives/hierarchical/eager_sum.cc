#include "collectives/hierarchical/eager_sum.h"

#include "base/errors.h"

namespace roundel {
namespace {

Plan outline_of_allreduce(DType scalar, const Reduction& reduction) {
  Plan plan;
  plan.reset(Pattern::allreduce, reduction.ranks, scalar, scalar);
  plan.reduction = reduction;
  return plan;
}

std::byte* scalars_in(std::string& text) { return reinterpret_cast<std::byte*>(text.data()); }
const std::byte* scalars_in(std::string_view text) {
  return reinterpret_cast<const std::byte*>(text.data());
}

}  // namespace

EagerSum::EagerSum(const HostMap& hosts, DType scalar, const Reduction& reduction,
                   std::int64_t bytes)
    : scalar_(scalar),
      bytes_(bytes),
      count_(bytes / static_cast<std::int64_t>(size_of(scalar))),
      arithmetic_(hosts, outline_of_allreduce(scalar, reduction)) {}

std::string EagerSum::of_host(const Channel& local) const {
  std::vector<const std::byte*> inputs(local.size());
  for (int local_rank = 0; local_rank < local.size(); ++local_rank) {
    inputs[local_rank] = local.message(local_rank).last(bytes_).data();
  }
  std::string partial(bytes_, '\0');
  reduce(scalar_, arithmetic_.local_reduction(), inputs, count_, scalars_in(partial));
  std::string total(arithmetic_.total_bytes(count_), '\0');
  arithmetic_.to_total(scalars_in(partial), count_, scalars_in(total));
  return total;
}

std::string EagerSum::combine(std::string_view lower, std::string_view upper) const {
  check_length(lower);
  check_length(upper);
  std::string total(lower.size(), '\0');
  arithmetic_.combine(scalars_in(lower), scalars_in(upper), count_, scalars_in(total));
  return total;
}

std::string EagerSum::result(std::string total) const {
  check_length(total);
  std::string result(bytes_, '\0');
  arithmetic_.to_result(scalars_in(total), count_, scalars_in(result), nullptr);
  return result;
}

void EagerSum::check_length(std::string_view total) const {
  if (std::ssize(total) != arithmetic_.total_bytes(count_)) {
    fail(ErrorCode::system, "a peer's total has the wrong length");
  }
}

}  // namespace roundel
