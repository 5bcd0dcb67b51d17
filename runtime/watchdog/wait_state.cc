#include "runtime/watchdog/wait_state.h"

#include <algorithm>

#include "base/errors.h"
#include "base/wire.h"

namespace roundel {
namespace {

template <class Items, class Put>
void put_each(Writer& writer, const Items& items, Put put) {
  writer.put(static_cast<std::uint32_t>(items.size()));
  for (const auto& item : items) put(item);
}

template <class Get>
void get_each(Reader& reader, Get get) {
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) get();
}

ControllerState read_controller_state(Reader& reader, int size) {
  ControllerState state{.controller = reader.get<ControllerId>(),
                        .rounds = reader.get<std::uint64_t>(),
                        .phase = reader.get<Phase>(),
                        .count = reader.get<std::uint64_t>()};
  get_each(reader, [&] {
    const int first = reader.get<int>();
    const int last = reader.get<int>();
    const int previous = state.member_runs.empty() ? -1 : state.member_runs.back().second;
    if (first <= previous || last < first || last >= size) {
      fail(ErrorCode::system, "a peer's list of ranks makes no sense");
    }
    state.member_runs.emplace_back(first, last);
  });
  get_each(reader, [&] {
    state.operations.push_back({std::string(reader.get_text()), std::string(reader.get_text())});
  });
  return state;
}

}  // namespace

std::vector<std::pair<int, int>> runs_of(std::span<const int> ranks) {
  std::vector<std::pair<int, int>> runs;
  for (const int rank : ranks) {
    if (runs.empty() || runs.back().second + 1 != rank) runs.emplace_back(rank, rank);
    runs.back().second = rank;
  }
  return runs;
}

std::vector<int> ControllerState::members() const {
  std::vector<int> ranks;
  for (const auto& [first, last] : member_runs) {
    for (int rank = first; rank <= last; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

std::string WaitState::encode() const {
  if (controller_states.empty() && moving.empty()) return "";
  Writer writer;
  writer.put(other_threads).put(needs_grace).put(warning);
  put_each(writer, moving, [&](const ControllerId& controller) { writer.put(controller); });
  put_each(writer, blocked_threads, [&](const BlockedThread& blocked_thread) {
    writer.put_text(blocked_thread.operation)
        .put(blocked_thread.controller)
        .put_text(blocked_thread.location);
  });
  put_each(writer, controller_states, [&](const ControllerState& state) {
    writer.put(state.controller).put(state.rounds).put(state.phase).put(state.count);
    put_each(writer, state.member_runs, [&](auto run) { writer.put(run.first).put(run.second); });
    put_each(writer, state.operations, [&](const OpenOperation& operation) {
      writer.put_text(operation.description).put_text(operation.label);
    });
  });
  return writer.bytes();
}

std::optional<WaitState> WaitState::decode(std::string_view encoded, int size) {
  if (encoded.empty()) return std::nullopt;
  try {
    Reader reader(encoded);
    WaitState wait_state{.other_threads = reader.get<int>(),
                         .needs_grace = reader.get<bool>(),
                         .warning = reader.get<Warning>()};
    get_each(reader, [&] { wait_state.moving.push_back(reader.get<ControllerId>()); });
    get_each(reader, [&] {
      wait_state.blocked_threads.push_back({std::string(reader.get_text()),
                                            reader.get<ControllerId>(),
                                            std::string(reader.get_text())});
    });
    get_each(reader,
             [&] { wait_state.controller_states.push_back(read_controller_state(reader, size)); });
    return wait_state;
  } catch (const Error&) {
    return std::nullopt;
  }
}

const ControllerState* WaitState::state_in(const ControllerId& controller) const {
  const auto found = std::ranges::find(controller_states, controller, &ControllerState::controller);
  return found != controller_states.end() ? &*found : nullptr;
}

}  // namespace roundel
