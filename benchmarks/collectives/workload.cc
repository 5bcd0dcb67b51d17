#include "workload.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/scalars.h"

namespace roundel::bench {

Workload::Workload(const Options& options, std::int64_t bytes, int rank, int ranks)
    : options_(options),
      rank_(rank),
      ranks_(ranks),
      width_(static_cast<std::int64_t>(size_of(options.dtype))) {
  const int parts =
      gathers() || scatters() || options.collective == Collective::alltoall ? ranks : 1;
  part_ = options.collective == Collective::barrier ? 0 : bytes / width_ / parts;
  total_ = part_ * parts;
}

bool Workload::gathers() const {
  return options_.collective == Collective::allgather || options_.collective == Collective::gather;
}

bool Workload::scatters() const {
  return options_.collective == Collective::reducescatter ||
         options_.collective == Collective::scatter;
}

bool Workload::has_in_place_form() const {
  return options_.collective != Collective::send && options_.collective != Collective::barrier;
}

double Workload::bus_factor() const {
  const double others = (ranks_ - 1.0) / ranks_;
  if (options_.collective == Collective::allreduce) return 2 * others;
  return gathers() || scatters() || options_.collective == Collective::alltoall ? others : 1;
}

Call Workload::call(std::byte* first, std::byte* second, bool in_place) const {
  Call call{first, second, gathers() ? part_ : total_, scatters() ? part_ : total_, in_place};
  if (in_place) {
    std::byte* own_part = first + (rank_ * part_ * width_);
    call.input = gathers() ? own_part : first;
    call.output = scatters() ? own_part : first;
  }
  return call;
}

// Small integers, so that every type holds every result exactly in any order of summation. For each
// element, only two ranks contribute something other than the identity.
double Workload::value(int rank, std::int64_t index) const {
  const std::uint64_t mixed = (static_cast<std::uint64_t>(index) * 0x9e3779b97f4a7c15U) >> 40;
  if ((mixed + rank) % ranks_ < 2) return static_cast<double>(1 + (((mixed / 7) + rank) % 9));
  return options_.op == ReduceOp::product ? 1 : 0;
}

double Workload::reduced(std::int64_t index) const {
  double total = value(0, index);
  for (int rank = 1; rank < ranks_; ++rank) {
    switch (options_.op) {
      case ReduceOp::min: total = std::min(total, value(rank, index)); break;
      case ReduceOp::max: total = std::max(total, value(rank, index)); break;
      case ReduceOp::product: total *= value(rank, index); break;
      default: total += value(rank, index); break;
    }
  }
  if (options_.op != ReduceOp::average) return total;
  return is_integer(options_.dtype) ? std::trunc(total / ranks_) : total / ranks_;
}

double Workload::expected(std::int64_t index) const {
  const std::int64_t own_start = rank_ * part_;
  const auto owner = static_cast<int>(index / part_);
  switch (options_.collective) {
    case Collective::allgather:
    case Collective::gather: return value(owner, index % part_);
    case Collective::alltoall: return value(owner, own_start + (index % part_));
    case Collective::broadcast: return value(options_.root, index);
    case Collective::scatter: return value(options_.root, own_start + index);
    case Collective::reducescatter: return reduced(own_start + index);
    case Collective::send: return value((rank_ + ranks_ - 1) % ranks_, index);
    default: return reduced(index);
  }
}

std::vector<std::byte> Workload::input() const {
  const std::int64_t count = gathers() ? part_ : total_;
  std::vector<std::byte> bytes(count * width_);
  with_scalar(options_.dtype, [&]<class T>(T) {
    auto* values = reinterpret_cast<T*>(bytes.data());
    for (std::int64_t i = 0; i < count; ++i)
      values[i] = static_cast<T>(static_cast<float>(value(rank_, i)));
  });
  return bytes;
}

std::int64_t Workload::count_wrong(const std::vector<std::byte>& output) const {
  const bool is_rooted =
      options_.collective == Collective::reduce || options_.collective == Collective::gather;
  if (is_rooted && rank_ != options_.root) return 0;
  // Only a float's average is rounded.
  const double rounding = width_ == 2 ? 0.02 : 1e-6;
  const double tolerance =
      options_.op == ReduceOp::average && is_float(options_.dtype) ? rounding : 0;
  return with_scalar(options_.dtype, [&]<class T>(T) {
    const auto* values = reinterpret_cast<const T*>(output.data());
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; i < std::ssize(output) / width_; ++i) {
      const double right = expected(i);
      wrong += std::abs(static_cast<float>(values[i]) - right) <= tolerance * right ? 0 : 1;
    }
    return wrong;
  });
}

}  // namespace roundel::bench
