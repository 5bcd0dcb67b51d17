#include <arpa/inet.h>

#include <cerrno>

#include "roundel/error.h"
#include "support/catch.h"
#include "transports/verbs/ports.h"

namespace roundel::verbs {
namespace {

Gid gid_of(int index, const char* address, bool is_roce_v2) {
  Gid gid{.index = index, .is_roce_v2 = is_roce_v2};
  REQUIRE(inet_pton(AF_INET6, address, gid.bytes.data()) == 1);
  return gid;
}

Port roce_port(const std::string& device, double gigabits = 100) {
  Port port;
  port.device = device;
  port.is_active = true;
  port.mtu = 4096;
  port.gigabits = gigabits;
  port.gids = {gid_of(0, "fe80::1", false),           gid_of(1, "fe80::1", true),
               gid_of(2, "::ffff:169.254.0.1", true), gid_of(3, "2001:db8::1", true),
               gid_of(4, "::ffff:192.0.2.1", false),  gid_of(5, "::ffff:192.0.2.1", true)};
  return port;
}

Port infiniband_port(const std::string& device) {
  Port port = roce_port(device);
  port.is_infiniband = true;
  port.needs_gid = false;
  port.lid = 17;
  port.gids.clear();
  return port;
}

/// The choice, such as "mlx5_0:1 GID 5", or else the error.
std::string outcome(const std::vector<Port>& ports, const VerbsOptions& options = {}) {
  std::vector<std::string> notes;
  std::string text;
  try {
    const PortChoice choice = choose_port(ports, options, notes);
    text = choice.port.name() + (choice.gid ? " GID " + std::to_string(choice.gid->index) : "");
  } catch (const Error& error) {
    text = error.what();
  }
  CHECK(notes.size() == ports.size());
  return text;
}

bool says(const std::string& text, const char* words) {
  return text.find(words) != std::string::npos;
}

}  // namespace

TEST_CASE("verbs prefers a routable RoCE v2 address, and IPv4 among those") {
  Port port = roce_port("a");
  for (const int best : {5, 3, 2, 1, 4, 0}) {
    CHECK(outcome({port}) == "a:1 GID " + std::to_string(best));
    std::erase_if(port.gids, [&](const Gid& gid) { return gid.index == best; });
  }
  CHECK(says(outcome({port}), "give its network interface an IP address"));
}

TEST_CASE("verbs passes over GIDs that cannot be read, unless one is asked for") {
  Port port = roce_port("a");
  port.gids[5].error = EINVAL;
  CHECK(outcome({port}) == "a:1 GID 3");

  VerbsOptions options;
  options.gid_index = 0;
  CHECK(outcome({port}, options) == "a:1 GID 0");
  options.gid_index = 5;
  CHECK(says(outcome({port}, options), "the query of GID 5 failed (Invalid argument)"));
  options.gid_index = 6;
  CHECK(says(outcome({port}, options), "no GID 6; unset ROUNDEL_RDMA_GID_INDEX"));

  for (Gid& gid : port.gids) gid.error = EPERM;
  CHECK(says(outcome({port}), "failed (Operation not permitted)"));
  CHECK(outcome({port, roce_port("b", 10)}) == "b:1 GID 5");
}

TEST_CASE("verbs prefers InfiniBand, then speed, then distance, and then goes round-robin") {
  std::vector<Port> ports{roce_port("far"), roce_port("slow", 25), roce_port("x"), roce_port("y")};
  VerbsOptions options;
  options.distances = {{"slow", 0}, {"x", 1}, {"y", 1}, {"far", 4}};
  for (const char* expected : {"x:1 GID 5", "y:1 GID 5", "x:1 GID 5"}) {
    CHECK(outcome(ports, options) == expected);
    ++options.round_robin_index;
  }
  ports[0].gigabits = 400;
  CHECK(outcome(ports, options) == "far:1 GID 5");

  ports.push_back(infiniband_port("ib"));
  options.gid_index = 3;
  CHECK(outcome(ports, options) == "ib:1");
  ports.back().is_active = false;
  CHECK(outcome(ports, options) == "far:1 GID 3");
  CHECK(says(outcome({ports.back()}), "subnet manager"));
}

TEST_CASE("ROUNDEL_RDMA_DEVICE names devices or ports") {
  std::vector<Port> ports{roce_port("mlx5_1"), roce_port("mlx5_10"), roce_port("mlx5_10")};
  ports[2].number = 2;
  const auto with = [&](const char* list) {
    VerbsOptions options;
    options.device = list;
    return outcome(ports, options);
  };
  CHECK(with("mlx5_10") == "mlx5_10:1 GID 5");
  CHECK(with("absent,mlx5_10:2") == "mlx5_10:2 GID 5");
  CHECK(with(" absent , MLX5_10:2,\r\n") == "mlx5_10:2 GID 5");
  CHECK(says(with("mlx5"), "none of the RDMA ports, which are mlx5_1:1, mlx5_10:1, mlx5_10:2"));
}

TEST_CASE("NCCL_IB_HCA counts as NCCL reads it, unless ROUNDEL_RDMA_DEVICE is set") {
  std::vector<Port> ports{roce_port("mlx5_10"), roce_port("mlx5_1"), roce_port("mlx5_2")};
  ports[2].number = 2;
  VerbsOptions options;
  const auto with = [&](const char* list) {
    options.nccl_devices = list;
    return outcome(ports, options);
  };
  CHECK(with("mlx5_1") == "mlx5_10:1 GID 5");
  CHECK(with("=mlx5_1") == "mlx5_1:1 GID 5");
  CHECK(with("^mlx5_1") == "mlx5_2:2 GID 5");
  CHECK(with("^=mlx5_10") == "mlx5_1:1 GID 5");
  CHECK(with("absent,mlx5:2") == "mlx5_2:2 GID 5");
  CHECK(says(with("mlx4"), "NCCL_IB_HCA=mlx4 names none"));
  options.device = "mlx5_1";
  CHECK(with("mlx4") == "mlx5_1:1 GID 5");
}

}  // namespace roundel::verbs
