#include "collectives/hierarchical/arithmetic.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/dtype.h"

namespace roundel {
namespace {

/// The tree is reduced this many bytes at a time, so that the work stays in the L1 cache.
constexpr std::int64_t kBlockBytes = 4 << 10;

bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

/// The divisor for partials that keeps a float16 mean from overflowing before its final division.
/// It is a power of two, so dividing is exact, and a partial of the largest values rounds down.
double headroom_for(const HostMap& hosts, const Plan& plan) {
  const Reduction& reduction = plan.reduction;
  const bool shrinks = reduction.op == ReduceOp::average ||
                       (reduction.op == ReduceOp::sum && std::abs(reduction.postscale) < 1);
  const bool is_needed = plan.wire() == DType::float16 && shrinks;
  return is_needed ? std::bit_ceil(static_cast<unsigned>(hosts.most())) : 1;
}

}  // namespace

HostArithmetic::HostArithmetic(const HostMap& hosts, const Plan& plan)
    : hosts_(hosts),
      wire_(plan.wire()),
      total_(is_half(wire_) ? DType::float32 : wire_),
      contributes_(hosts.count(), true) {
  const auto [op, prescale, postscale, ranks] = plan.reduction;
  const double headroom = headroom_for(hosts, plan);
  local_ = {op == ReduceOp::average ? ReduceOp::sum : op, prescale, 1 / headroom};
  cross_ = {op, 1, postscale * headroom, ranks};
  const auto is_absent = [&](int member) { return index_of(plan.absent, member) >= 0; };
  for (const int member : plan.absent) {
    const int host = hosts.host_of(member);
    if (host == hosts.host()) absent_local_ranks_.push_back(hosts.local_rank_of(member));
    if (hosts.local_rank_of(member) == 0)
      contributes_[host] = !std::ranges::all_of(hosts.on(host), is_absent);
  }
}

bool HostArithmetic::supports(DType scalar, ReduceOp op) {
  return op != ReduceOp::average || !is_integer(scalar);
}

bool HostArithmetic::partial_is_input(int host) const {
  return hosts_.on(host).size() == 1 && local_.prescale == 1 && local_.postscale == 1;
}

bool HostArithmetic::contributes(HostRange hosts) const {
  const auto end = contributes_.begin() + hosts.end;
  return std::find(contributes_.begin() + hosts.first, end, true) != end;
}

std::int64_t HostArithmetic::total_bytes(std::int64_t count) const {
  return count * static_cast<std::int64_t>(size_of(total_));
}

void HostArithmetic::to_total(const std::byte* partial, std::int64_t count,
                              std::byte* total) const {
  if (total_ != wire_) {
    widen(wire_, partial, count, total);
  } else {
    std::memcpy(total, partial, total_bytes(count));
  }
}

void HostArithmetic::combine(const std::byte* lower, const std::byte* upper, std::int64_t count,
                             std::byte* total) const {
  reduce(total_, {.op = local_.op}, std::array{lower, upper}, count, total);
}

void HostArithmetic::to_result(std::byte* total, std::int64_t count, std::byte* result,
                               std::byte* copy) const {
  const std::array<const std::byte*, 1> source{total};
  if (total_ == wire_) {
    reduce(total_, cross_, source, count, result, copy);
    return;
  }
  reduce(total_, cross_, source, count, total);
  narrow(wire_, total, count, result);
  if (copy != nullptr) std::memcpy(copy, result, count * size_of(wire_));
}

void HostArithmetic::reduce_partials(Sources partials, std::int64_t count, std::byte* result,
                                     std::byte* copy) {
  // For up to three hosts the tree's order is the hosts' order, which the kernel does in one pass.
  if (partials.size() <= 3) {
    present_.assign(partials.begin(), partials.end());
    std::erase(present_, nullptr);
    reduce(wire_, cross_, present_, count, result, copy);
    return;
  }
  blocks_.resize((std::bit_width(partials.size()) + 1) * kBlockBytes);
  const std::int64_t block = kBlockBytes / total_bytes(1);
  for (std::int64_t first = 0; first < count; first += block) {
    const std::int64_t size = std::min(block, count - first);
    const std::byte* total = fold(partials, {0, hosts_.count()}, first, size, 0);
    if (total != blocks_.data()) std::memcpy(blocks_.data(), total, total_bytes(size));
    const std::size_t skip = first * size_of(wire_);
    to_result(blocks_.data(), size, result + skip, copy != nullptr ? copy + skip : nullptr);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
const std::byte* HostArithmetic::fold(Sources partials, HostRange range, std::int64_t first,
                                      std::int64_t count, int depth) {
  std::byte* block = &blocks_[depth * kBlockBytes];
  if (range.size() == 1) {
    if (partials[range.first] == nullptr) return nullptr;
    const std::byte* partial = partials[range.first] + (first * size_of(wire_));
    if (total_ == wire_) return partial;
    to_total(partial, count, block);
    return block;
  }
  const std::byte* lower = fold(partials, range.lower(), first, count, depth);
  const std::byte* upper =
      fold(partials, range.upper(), first, count, depth + (lower != nullptr ? 1 : 0));
  if (lower == nullptr || upper == nullptr) return lower != nullptr ? lower : upper;
  combine(lower, upper, count, block);
  return block;
}

}  // namespace roundel
