#include "gpu/simulated_nccl.h"

#include <algorithm>
#include <cstring>

#include "support/job.h"

namespace roundel::test {
namespace {

using Kind = NcclCall::Kind;
constexpr std::int64_t kPointToPoint = -1;

template <class T>
void reduce_like_nccl(const std::vector<const std::byte*>& inputs, const NcclCall& call) {
  using Float = std::conditional_t<sizeof(T) == 8, double, float>;
  using Number = std::conditional_t<std::is_integral_v<T>, __int128_t, Float>;
  for (std::int64_t i = 0; i < call.count; ++i) {
    Number total = 0;
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      T stored;
      std::memcpy(&stored, inputs[rank] + (i * sizeof stored), sizeof stored);
      const auto value = static_cast<Number>(stored);  // NOLINT(bugprone-signed-char-misuse)
      if (rank == 0 || (call.op == ReduceOp::min && value < total) ||
          (call.op == ReduceOp::max && value > total)) {
        total = value;
      } else if (call.op == ReduceOp::product) {
        total *= value;
      } else if (call.op == ReduceOp::sum || call.op == ReduceOp::average) {
        total += value;
      }
    }
    if (call.op == ReduceOp::average) total /= static_cast<Number>(inputs.size());
    static_cast<T*>(call.to)[i] = static_cast<T>(total);
  }
}

}  // namespace

void SimulatedNccl::post(const Key& key, const NcclCall& call, std::int64_t first,
                         std::int64_t count) {
  const auto* from = static_cast<const std::byte*>(call.from);
  const std::size_t size = size_of(call.dtype);
  Message message{call, {from + (first * size), from + ((first + count) * size)}};
  const std::scoped_lock lock(mutex_);
  messages_.emplace(key, std::move(message));
  changed_.notify_all();
}

std::vector<SimulatedNccl::Message> SimulatedNccl::collect(const std::vector<Key>& keys,
                                                           const std::atomic<bool>& aborted) {
  std::vector<Message> taken;
  std::unique_lock lock(mutex_);
  for (const Key& key : keys) {
    while (!messages_.contains(key)) {
      if (aborted) return {};
      changed_.wait_for(lock, std::chrono::milliseconds(5));
    }
    taken.push_back(std::move(messages_.extract(messages_.lower_bound(key)).mapped()));
  }
  return taken;
}

void SimulatedNccl::run(int rank, const std::vector<NcclCall>& calls,
                        const std::atomic<bool>& aborted) {
  for (const NcclCall& call : calls) {
    if (call.kind == Kind::send) post({kPointToPoint, rank, call.peer}, call, 0, call.count);
  }
  for (const NcclCall& call : calls) {
    if (call.kind < Kind::send) run_collective(rank, call, aborted);
    if (call.kind != Kind::receive) continue;
    for (const Message& message : collect({{kPointToPoint, call.peer, rank}}, aborted)) {
      EXPECT(message.call.count == call.count);
      std::memcpy(call.to, message.bytes.data(), message.bytes.size());
    }
  }
}

void SimulatedNccl::run_collective(int rank, const NcclCall& call,
                                   const std::atomic<bool>& aborted) {
  EXPECT(call.dtype != DType::int16 && call.dtype != DType::uint16 && call.dtype < DType::boolean);
  const std::int64_t number = next_call_[rank]++;
  const bool is_silent = call.kind == Kind::broadcast && call.peer != rank;
  std::vector<Key> keys;
  for (int peer = 0; peer < size_; ++peer) {
    post({number, rank, peer}, call, call.kind == Kind::reducescatter ? peer * call.count : 0,
         is_silent ? 0 : call.count);
    keys.emplace_back(number, peer, rank);
  }
  const std::vector<Message> messages = collect(keys, aborted);
  std::vector<const std::byte*> inputs;
  auto* to = static_cast<std::byte*>(call.to);
  for (const auto& [other, bytes] : messages) {
    EXPECT(std::tie(other.kind, other.count, other.dtype, other.op, other.peer) ==
           std::tie(call.kind, call.count, call.dtype, call.op, call.peer));
    inputs.push_back(bytes.data());
    if (call.kind == Kind::allgather || call.kind == Kind::broadcast)
      to = std::copy(bytes.begin(), bytes.end(), to);
  }
  const bool reduces =
      call.kind <= Kind::reducescatter || (call.kind == Kind::reduce && call.peer == rank);
  if (!reduces || inputs.empty()) return;
  with_scalar(call.dtype, [&]<class T>(T) { reduce_like_nccl<T>(inputs, call); });
}

}  // namespace roundel::test
