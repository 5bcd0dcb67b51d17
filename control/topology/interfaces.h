#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <filesystem>
#include "base/net/address.h"
#include "control/topology/hardware.h"

namespace roundel {

/// One address of a network interface.
struct Interface {
  /// Such as "eth0 10.0.0.1".
  std::string label() const { return name + " " + address.text(); }

  std::string name;
  IpAddress address;
  int prefix = 0;
  int megabits = 0;  ///< 0 if it is not known.
  int distance = 0;  ///< From this rank's cores.
  bool is_up = true;
};

/// What the hardware under an interface offers.
struct Link {
  int megabits = 0;
  /// The largest int if there is no hardware.
  int distance = 0;
};

/// Follows a bond, a team, a VLAN or a bridge down to its NICs, whose `distances` are known.
Link link_of(const std::string& name, const std::vector<std::pair<std::string, int>>& distances,
             const std::filesystem::path& sysfs = "/sys/class/net");

/// Finding the hardware takes far longer than the rest. Without it, all interfaces count as
/// virtual.
std::vector<Interface> list_interfaces(Hardware::Devices devices = Hardware::Devices::with);

/// Its place in ROUNDEL_IFACE, or nothing if that rules it out.
std::optional<std::size_t> place_in_wish(const Interface& interface, std::string_view wish);

/// Those at which other machines should try to reach this one, the best first. `wish` is
/// ROUNDEL_IFACE. `verdicts` gets a line for each of the rest. Throws if none is left.
std::vector<Interface> choose_interfaces(std::span<const Interface> all, std::string_view wish,
                                         std::vector<std::string>& verdicts);

/// Where a rank of a job on several machines listens: at the chosen interfaces and the loopback if
/// there is a `wish`, and otherwise everywhere.
std::vector<IpAddress> listening_addresses(std::span<const Interface> all, std::string_view wish);

}  // namespace roundel
