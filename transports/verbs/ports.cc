#include "transports/verbs/ports.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>

#include <algorithm>
#include <climits>
#include <sstream>
#include <tuple>

#include "base/errors.h"

namespace roundel::verbs {
namespace {

bool is_ipv4(const GidBytes& gid) {
  constexpr std::array<std::uint8_t, 12> kPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kPrefix.begin(), kPrefix.end(), gid.begin());
}

bool is_link_local(const GidBytes& gid) {
  return is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && (gid[1] >> 6) == 2;
}

std::string address_text(const GidBytes& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return is_ipv4(gid) ? inet_ntop(AF_INET, &gid[12], text.data(), text.size())
                      : inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

bool is_listed(const Port& port, std::string list) {
  std::ranges::replace(list, ',', ' ');
  std::istringstream words(list);
  bool is_empty = true;
  for (std::string word; words >> word; is_empty = false) {
    for (const std::string& name : {port.device, port.name()}) {
      if (strcasecmp(word.c_str(), name.c_str()) == 0) return true;
    }
  }
  return is_empty;
}

/// NCCL_IB_HCA lists name prefixes, each with an optional ":PORT". A leading ^ excludes them, and a
/// following = requires exact names.
bool is_listed_for_nccl(const Port& port, std::string list) {
  const bool excludes = list.starts_with('^');
  const bool is_exact = list.substr(excludes ? 1 : 0).starts_with('=');
  std::ranges::replace_if(list, [](char c) { return c == ',' || c == '^' || c == '='; }, ' ');
  std::istringstream words(list);
  bool is_empty = true;
  for (std::string word; words >> word; is_empty = false) {
    const std::size_t colon = std::min(word.find(':'), word.size());
    const std::string name = word.substr(0, colon);
    const bool has_port =
        colon == word.size() || std::strtol(&word[colon + 1], nullptr, 10) == port.number;
    if (has_port && (is_exact ? port.device == name : port.device.starts_with(name))) {
      return !excludes;
    }
  }
  return is_empty || excludes;
}

Gid choose_gid(const Port& port, int index) {
  const auto preference = [&](const Gid& gid) {
    return std::tuple(index >= 0 && gid.index != index, gid.error != 0, !gid.is_roce_v2,
                      is_link_local(gid.bytes), !is_ipv4(gid.bytes));
  };
  const auto best = std::ranges::min_element(port.gids, {}, preference);
  if (best == port.gids.end()) {
    fail(ErrorCode::unsupported, "it has no GID; give its network interface an IP address");
  }
  if (index >= 0 && best->index != index) {
    fail(ErrorCode::unsupported,
         "it has no GID {}; unset ROUNDEL_RDMA_GID_INDEX, or pick one from `ibv_devinfo -v`",
         index);
  }
  if (best->error != 0) {
    fail(ErrorCode::unsupported,
         "the query of GID {} failed ({}); check ROUNDEL_RDMA_GID_INDEX, and in a container, that "
         "the port's network interface is in its network namespace",
         best->index, std::generic_category().message(best->error));
  }
  return *best;
}

/// Throws with the reason if the port cannot be used.
PortChoice check_port(const Port& port, const VerbsOptions& options) {
  if (!port.defect.empty()) throw Error(ErrorCode::unsupported, port.defect);
  if (!port.is_active) {
    fail(ErrorCode::unsupported, "the port is down; check its cable, and {}",
         port.is_infiniband ? "that a subnet manager is running"
                            : "bring its network interface up with `ip link set`");
  }
  if (!port.needs_gid) return {port, std::nullopt};
  return {port, choose_gid(port, options.gid_index)};
}

/// A sort key: lower is better.
std::tuple<bool, double, int> sort_key(const Port& port, const VerbsOptions& options) {
  const auto known =
      std::ranges::find(options.distances, port.device, &std::pair<std::string, int>::first);
  return {!port.is_infiniband, -port.gigabits,
          known != options.distances.end() ? known->second : INT_MAX};
}

std::string describe_choice(const PortChoice& choice) {
  const std::string address =
      choice.gid ? fmt::format("GID {} = {}{}", choice.gid->index, address_text(choice.gid->bytes),
                               choice.gid->is_roce_v2 ? ", RoCE v2" : "")
                 : fmt::format("LID {}", choice.port.lid);
  return fmt::format("chosen ({}, {})", choice.port.summary(), address);
}

std::string why_not_chosen(const Port& port, const Port& winner, const VerbsOptions& options) {
  const auto [is_roce, slowness, distance] = sort_key(port, options);
  const auto best = sort_key(winner, options);
  const char* reason = is_roce != std::get<0>(best)    ? "is InfiniBand"
                       : slowness != std::get<1>(best) ? "is faster"
                       : distance != std::get<2>(best) ? "is nearer"
                                                       : "is as good, and ranks take turns";
  return fmt::format("not chosen, since {} {}", winner.name(), reason);
}

}  // namespace

std::string Port::name() const { return fmt::format("{}:{}", device, number); }

std::string Port::summary() const {
  if (!defect.empty()) return defect;
  const char* kind = is_infiniband ? "InfiniBand" : "RoCE";
  if (!is_active) return fmt::format("{}, down", kind);
  return fmt::format("{}, active, {:g} Gbit/s, MTU {}", kind, gigabits, mtu);
}

PortChoice choose_port(std::span<const Port> ports, const VerbsOptions& options,
                       std::vector<std::string>& notes) {
  std::vector<PortChoice> usable;
  std::vector<std::string> rejections;
  std::vector<std::string> left_out;
  const bool follows_nccl = options.device.empty();
  const char* const variable = follows_nccl ? "NCCL_IB_HCA" : "ROUNDEL_RDMA_DEVICE";
  const std::string& list = follows_nccl ? options.nccl_devices : options.device;
  for (const Port& port : ports) {
    if (!(follows_nccl ? is_listed_for_nccl(port, list) : is_listed(port, list))) {
      left_out.push_back(port.name());
      notes.push_back(port.name() + ": left out by " + variable);
      continue;
    }
    try {
      usable.push_back(check_port(port, options));
    } catch (const Error& error) {
      rejections.push_back(fmt::format("{}: rejected, since {}", port.name(), error.what()));
      notes.push_back(rejections.back());
    }
  }
  if (usable.empty() && rejections.empty()) {
    fail(ErrorCode::unsupported, "{}={} names none of the RDMA ports, which are {}", variable, list,
         fmt::join(left_out, ", "));
  }
  if (usable.empty()) {
    fail(ErrorCode::unsupported, "no RDMA port can be used. {}", fmt::join(rejections, ". "));
  }

  const auto sort_key_of = [&](const PortChoice& choice) { return sort_key(choice.port, options); };
  std::ranges::stable_sort(usable, {}, sort_key_of);
  const auto equals = std::ranges::count(usable, sort_key_of(usable.front()), sort_key_of);
  const PortChoice& winner = usable[options.round_robin_index % equals];
  for (const PortChoice& choice : usable) {
    notes.push_back(fmt::format("{}: {}", choice.port.name(),
                                &choice == &winner
                                    ? describe_choice(choice)
                                    : why_not_chosen(choice.port, winner.port, options)));
  }
  return winner;
}

}  // namespace roundel::verbs
