#include "collectives/adasum.h"

#include <cstring>
#include <limits>

#include "collectives/dispatch.h"
#include "collectives/kernels/float_mode.h"
#include "collectives/local/windows.h"
#include "collectives/nan_report.h"

namespace roundel {
namespace {

std::vector<std::vector<HostRange>> levels_of_tree(int members) {
  std::vector<std::vector<HostRange>> levels;
  for (std::vector<HostRange> nodes{{0, members}};;) {
    std::erase_if(nodes, [](HostRange range) { return range.size() == 1; });
    if (nodes.empty()) return levels;
    for (const HostRange range : levels.emplace_back(std::exchange(nodes, {}))) {
      nodes.insert(nodes.end(), {range.lower(), range.upper()});
    }
  }
}

/// A tensor of zeros has no direction, and keeps its weight.
double coefficient(double dot, double squared) {
  return squared >= std::numeric_limits<double>::min() ? 1 - (dot / squared / 2) : 1;
}

template <class Float>
void add_weighted(const void* values, double weight, std::span<double> total) {
  for (std::size_t i = 0; i < total.size(); ++i) {
    Float value;  // A tensor need not be aligned.
    std::memcpy(&value, static_cast<const std::byte*>(values) + (i * sizeof value), sizeof value);
    total[i] += weight * value;
  }
}

}  // namespace

Adasum::Adasum(Communicator& comm, const Plan& whole, bool scales)
    : comm_(comm), levels_(levels_of_tree(comm.size())), sources_(comm.size()) {
  const int members = comm.size();
  shares_.reset(Pattern::alltoall, members, whole.scalar(), whole.wire());
  shares_.absent = whole.absent;
  if (scales) shares_.reduction = whole.reduction;
  if (whole.nan_report != nullptr) shares_.report_to(*whole.nan_report);
  for (const Piece& piece : whole.sends[0].pieces()) {
    const SequenceRange input{&whole.sends[0], piece.start, piece.count};
    const SequenceRange output{&whole.receives[0], piece.start, piece.count};
    for (int member = 0; member < members; ++member) {
      shares_.sends[member].append(input.share(member, members));
      shares_.receives[member].append(output.share(member, members));
    }
    weights_.resize(piece.operand + 1, std::vector(members, shares_.reduction.prescale));
  }
  shares_.longest = shares_.sends[0].size();
  if (!is_in_last_pass()) products_.resize(weights_.size() * levels_.back().size());
}

Task<> Adasum::pass_over(const Plan& part, std::int64_t offset) {
  Channel& channel = comm_.flat();
  const int self = channel.rank();
  const Sequence& own = shares_.sends[self];
  Lanes lanes(channel, part);
  for (std::int64_t start = 0; start < part.longest; start += lanes.window()) {
    co_await lanes.step(start);
    const std::int64_t count = part.sends[self].available(start, lanes.window());
    own.for_each(offset + start, count,
                 [&](const Piece& piece, std::int64_t at, std::int64_t size) {
                   [[maybe_unused]] const StandardFloatMode mode;
                   std::array<std::byte, sizeof(Block)> scratch;
                   for (std::int64_t done = 0; done < size; done += kBlock) {
                     const SequenceRange positions{&own, at + done, std::min(kBlock, size - done)};
                     const std::int64_t position = positions.start - offset;
                     const std::int64_t skip = part.bytes(position - start);
                     for (int member = 0; member < channel.size(); ++member) {
                       if (index_of(shares_.absent, member) >= 0) continue;
                       sources_[member] = member == self ? view_of(part.sends[self], position,
                                                                   positions.count, scratch.data())
                                                         : channel.peer_message(member).lane + skip;
                     }
                     is_in_last_pass() ? combine(positions, piece.operand, channel.outbox() + skip)
                                       : measure(positions, piece.operand);
                   }
                 });
    if (!is_in_last_pass()) continue;
    part.receives[self].write(start, count, channel.outbox());
    co_await channel.step(part.bytes(count));
    for (int member = 0; member < channel.size(); ++member) {
      if (member == self) continue;
      const Sequence& result = part.receives[member];
      result.write(start, result.available(start, lanes.window()), channel.message(member).data());
    }
  }
}

Task<> Adasum::end_pass() {
  is_done_ = is_in_last_pass();
  if (is_done_) co_return;
  Plan sum;
  sum.reset(Pattern::allreduce, comm_.size(), DType::float64, DType::float64);
  sum.longest = static_cast<std::int64_t>(products_.size() * sizeof(Products) / sizeof(double));
  sum.sends[0].append({reinterpret_cast<std::byte*>(products_.data()), sum.longest});
  sum.receives[0] = sum.sends[0];
  co_await run_on_cpu(comm_, sum);
  correct_weights();
  levels_.pop_back();
  if (!is_in_last_pass()) products_.assign(weights_.size() * levels_.back().size(), {});
}

// Sums strictly in the order of the scalars, so the result does not depend on window boundaries.
void Adasum::measure(const SequenceRange& positions, std::uint32_t tensor) {
  const std::vector<HostRange>& nodes = levels_.back();
  Block lower;
  Block upper;
  for (std::size_t node = 0; node < nodes.size(); ++node) {
    weighted_sum(nodes[node].lower(), tensor, positions.count, lower);
    weighted_sum(nodes[node].upper(), tensor, positions.count, upper);
    Products& products = products_[(tensor * nodes.size()) + node];
    for (std::int64_t i = 0; i < positions.count; ++i) {
      products.lower_squared += lower[i] * lower[i];
      products.upper_squared += upper[i] * upper[i];
      products.dot += lower[i] * upper[i];
    }
  }
}

void Adasum::correct_weights() {
  [[maybe_unused]] const StandardFloatMode mode;
  auto products = products_.begin();
  for (std::vector<double>& weights : weights_) {
    for (const HostRange node : levels_.back()) {
      const auto [lower_squared, upper_squared, dot] = *products++;
      for (int member = node.first; member < node.end; ++member) {
        weights[member] *=
            coefficient(dot, member < node.lower().end ? lower_squared : upper_squared);
      }
    }
  }
}

void Adasum::combine(const SequenceRange& positions, std::uint32_t tensor, std::byte* result) {
  const DType wire = shares_.wire();
  Block total;
  weighted_sum({0, comm_.size()}, tensor, positions.count, total);
  for (std::int64_t i = 0; i < positions.count; ++i) total[i] *= shares_.reduction.postscale;
  if (wire == DType::float64) {
    std::memcpy(result, total.data(), shares_.bytes(positions.count));
  } else {
    std::array<float, kBlock> floats;
    std::copy_n(total.begin(), positions.count, floats.begin());
    const auto* bytes = reinterpret_cast<const std::byte*>(floats.data());
    if (wire == DType::float32) {
      std::memcpy(result, bytes, shares_.bytes(positions.count));
    } else {
      narrow(wire, bytes, positions.count, result);
    }
  }
  if (shares_.nan_report == nullptr || inspect_result(shares_, positions, result)) return;
  for (int member = 0; member < comm_.size(); ++member) {
    if (sources_[member] != nullptr) inspect_input(shares_, positions, sources_[member], member);
  }
}

void Adasum::weighted_sum(HostRange members, std::uint32_t tensor, std::int64_t count,
                          Block& total) const {
  const DType wire = shares_.wire();
  const std::span<double> used = std::span(total).first(count);
  std::ranges::fill(used, 0);
  for (int member = members.first; member < members.end; ++member) {
    const std::byte* source = sources_[member];
    if (source == nullptr) continue;
    const double weight = weights_[tensor][member];
    if (wire == DType::float64) {
      add_weighted<double>(source, weight, used);
    } else if (wire == DType::float32) {
      add_weighted<float>(source, weight, used);
    } else {
      std::array<std::byte, kBlock * sizeof(float)> floats;
      widen(wire, source, count, floats.data());
      add_weighted<float>(floats.data(), weight, used);
    }
  }
}

Task<> allreduce_adasum(Communicator& comm, const Plan& plan) {
  for (Adasum adasum(comm, plan); !adasum.is_done();) {
    co_await adasum.pass_over(adasum.shares(), 0);
    co_await adasum.end_pass();
  }
}

}  // namespace roundel
