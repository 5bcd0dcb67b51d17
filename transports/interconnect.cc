#include "transports/interconnect.h"

#include <algorithm>
#include <limits>

#include "base/errors.h"
#include "transports/fabric_choice.h"
#include "transports/tcp/tcp_fabric.h"

namespace roundel {
namespace {

/// A fabric opens a tag only once, and may still hold bytes of an abandoned round under it. So a
/// channel that reuses a tag takes TCP, where the bits above the limit tell the uses apart.
int first_stream_tag(const ChannelKey& key) {
  constexpr int kUses = std::numeric_limits<int>::max() / Fabric::kTagLimit;
  const int use = key.reuses == 0 ? 0 : 1 + static_cast<int>(key.reuses % kUses);
  return (use * Fabric::kTagLimit) + (key.tag * kFlows);
}

}  // namespace

Interconnect::Interconnect(Bootstrap& bootstrap, const Topology& topology, const Settings& settings,
                           DataConnections& connections, Doorbell& doorbell, const Log& log,
                           const Deadline& deadline)
    : connections_(connections),
      device_notes_(topology.size()),
      waker_(std::make_shared<Waker>(doorbell)) {
  FabricContext context{bootstrap, topology, settings, connections, deadline, device_notes_};
  tcp_.open = tcp_.type.open(context);
  context.tcp = tcp_.open.fabric.get();
  if (settings.transport == "auto") {
    open_available(context, log);
    if (!others_.empty()) choose_fastest(context, log);
  } else if (settings.transport != tcp_.type.name) {
    open_named(context);
  }
  negotiation_ = choose_negotiation_fabric();
}

Interconnect::Interconnect(const Interconnect& parent, int thread, const Topology& topology,
                           const Settings& settings)
    : connections_(parent.connections_), negotiation_(&tcp_), waker_(parent.waker_) {
  tcp_.open.fabric = open_tcp_fabric_for(thread, topology, settings, connections_);
}

void Interconnect::open_named(const FabricContext& context) {
  const FabricType& type =
      *std::ranges::find(fabric_table(), context.settings.transport, &FabricType::name);
  try {
    others_.push_back({type, type.open(context)});
  } catch (const Error& error) {
    fail(error.code(), "ROUNDEL_TRANSPORT is {}, but {}", type.name, error.what());
  }
  data_ = &others_.back();
}

void Interconnect::open_available(const FabricContext& context, const Log& log) {
  std::string working(tcp_.type.title);
  std::vector<std::string> problems;
  for (const FabricType& type : fabric_table().subspan(1)) {
    if (!type.probe(context)) continue;
    try {
      others_.push_back({type, type.open(context)});
      working = fmt::format("{} or {}", type.title, working);
    } catch (const Error& error) {
      problems.push_back(fmt::format("{} cannot start: {}", type.title, error.what()));
    }
  }
  if (context.topology.rank != 0) return;
  // Warn only if TCP is all that is left, since MPI may drive a device that verbs could not.
  const LogLevel level = others_.empty() ? LogLevel::warning : LogLevel::info;
  for (const std::string& problem : problems) log(level, "using {}, since {}", working, problem);
}

void Interconnect::choose_fastest(const FabricContext& context, const Log& log) {
  const auto candidate_of = [](const Entry& entry) {
    return FabricCandidate{entry.type.name, entry.open.fabric.get(),
                           entry.type.capabilities.cpu_cost_factor};
  };
  std::vector candidates{candidate_of(tcp_)};
  std::ranges::transform(others_, std::back_inserter(candidates), candidate_of);
  measure_fabrics(context.bootstrap, context.topology, candidates, context.deadline);
  measured_speeds_ = describe_speeds(candidates);

  const FabricCandidate& fastest = fastest_of(candidates);
  for (const FabricCandidate& candidate : candidates) {
    if (candidate.problem && context.topology.rank == 0) {
      log(LogLevel::warning, "not using {}: {}", candidate.name, candidate.problem->what());
    }
    const auto entry = std::ranges::find(others_, candidate.name,
                                         [](const Entry& other) { return other.type.name; });
    if (entry == others_.end()) continue;
    if (&candidate == &fastest) data_ = &*entry;
    if (!candidate.problem) continue;
    if (entry->open.on_failed_measurement) entry->open.on_failed_measurement();
    others_.erase(entry);
  }
}

const Interconnect::Entry* Interconnect::choose_negotiation_fabric() const {
  if (data_->type.capabilities.has_low_latency) return data_;
  const auto quicker = std::ranges::find_if(
      others_, [](const Entry& other) { return other.type.capabilities.negotiates_for_others; });
  return quicker != others_.end() ? &*quicker : data_;
}

std::unique_ptr<Stream> Interconnect::connect(int peer, const ChannelKey& key, Flow flow) {
  const OpenFabric& chosen = fabric_for(flow).open;
  const int tag = first_stream_tag(key) + static_cast<int>(flow);
  const bool is_usable = key.reuses == 0 && chosen.fabric->supports_tag(tag) &&
                         (chosen.reaches.empty() || chosen.reaches[peer]);
  const OpenFabric& used = is_usable ? chosen : tcp_.open;
  const bool is_matched = flow == Flow::inputs || flow == Flow::results;
  return is_matched ? used.fabric->open_matched(peer, tag) : used.fabric->open(peer, tag);
}

void Interconnect::forget_set(const ChannelKey& key) {
  const int first = first_stream_tag(key);
  connections_.refuse(first, first + (ChannelKey::kTagsPerSet * kFlows));
}

bool Interconnect::prepare_to_sleep() {
  watched_.clear();
  bool will_ring = true;
  for (const Entry& other : others_) will_ring &= other.open.fabric->prepare_to_sleep(watched_);
  will_ring &= tcp_.open.fabric->prepare_to_sleep(watched_);
  waker_->ring_for(watched_);
  return will_ring;
}

}  // namespace roundel
