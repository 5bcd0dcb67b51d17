#include "control/bootstrap/tcp_rendezvous.h"

#include <poll.h>

#include <atomic>
#include <random>
#include <thread>

#include "base/errors.h"
#include "base/net/socket_io.h"
#include "base/wire.h"
#include "control/bootstrap/rendezvous_messages.h"
#include "control/bootstrap/rendezvous_parameters.h"
#include "support/catch.h"
#include "support/layouts.h"

namespace roundel::test {
namespace {

using Names = std::vector<std::string>;

Deadline within(double seconds) { return {after(Seconds(seconds)), {}}; }

RendezvousAddress free_address() {
  return {{"127.0.0.1"}, Socket::listen(IpAddress::loopback(), 0).port()};
}

TcpRendezvous rendezvous(const RendezvousAddress& address, RankAndSize rank_and_size,
                         const Deadline& deadline = within(60),
                         const std::string& secret = "the secret") {
  return {address, [&] { return Key(secret); }, rank_and_size, "", deadline};
}

const std::size_t kChallengeBytes = Handshake::make_challenge(kRendezvousName).size();

/// Connects to rank 0 and reads its challenge, without authenticating.
Socket connect_unauthenticated(const RendezvousAddress& address, std::string* challenge = nullptr) {
  for (const Deadline deadline = within(60); !deadline.has_passed();) {
    Socket socket = Socket::connect(IpAddress::loopback(), address.port);
    if (const auto received = receive_bytes(socket.descriptor(), kChallengeBytes, within(5))) {
      if (challenge != nullptr) *challenge = *received;
      return socket;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  fail(ErrorCode::system, "rank 0 never listened");
}

Socket accept_client(const Socket& listener) {
  pollfd watched{listener.get(), POLLIN, 0};
  poll(&watched, 1, 60000);
  return listener.accept();
}

TEST_CASE("Ranks of different speeds can repeat the rendezvous on one port") {
  const RendezvousAddress address = free_address();
  on_threads(4, [&](int rank) {
    for (int round = 0; round < 8; ++round) {
      if (rank == round % 4) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      TcpRendezvous group = rendezvous(address, {rank, 4});
      const std::string tail(round, 'x');
      EXPECT(group.allgather(std::to_string(rank) + tail) ==
             Names{"0" + tail, "1" + tail, "2" + tail, "3" + tail});
      if (rank == (round + 1) % 4) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  });
}

TEST_CASE("Unauthenticated clients can neither join nor delay the TCP rendezvous") {
  const RendezvousAddress address = free_address();
  on_threads(2, [&](int rank) {
    std::vector<Socket> intruders;
    if (rank == 1) {
      for (int silent = 0; silent < 300; ++silent) {
        intruders.push_back(connect_unauthenticated(address));
      }
      // A valid request cannot be replayed on another connection, whose challenge differs.
      std::string challenge;
      connect_unauthenticated(address, &challenge);
      const std::string replayed = Handshake(Key("the secret"), challenge).make_request({1, 2});
      for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n\r\n"),
                                       std::string(300, '\xff'), replayed, replayed.substr(1)}) {
        send_bytes(intruders.emplace_back(connect_unauthenticated(address)).descriptor(), bytes,
                   within(60));
      }
      connect_unauthenticated(address);
      expect_error(ErrorCode::peer_lost, {"differ in ROUNDEL_SECRET"},
                   [&] { rendezvous(address, {1, 2}, within(60), "the secret!"); });
    }
    // Shorter than the handshake timeout, so this fails if rank 0 waits for a silent client.
    TcpRendezvous group = rendezvous(address, {rank, 2}, within(rank == 0 ? 60 : 8));
    EXPECT(group.allgather(std::to_string(rank)) == Names{"0", "1"});
  });
}

TEST_CASE("A rank sends nothing to a server without the banner") {
  const Socket listener = Socket::listen(IpAddress::loopback(), 0);
  std::atomic<bool> is_over = false;
  on_threads(2, [&](int role) {
    if (role == 0) {
      const Socket client = accept_client(listener);
      send_bytes(client.descriptor(), "SSH-2.0-OpenSSH_9.2p1 Debian\r\n", within(60));
      const bool received = receive_bytes(client.descriptor(), 1, within(60)).has_value();
      is_over = true;
      EXPECT(!received);
      return;
    }
    const auto interrupt = [&] {
      if (is_over) fail(ErrorCode::system, "interrupted");
    };
    expect_error(ErrorCode::system, {"interrupted"}, [&] {
      rendezvous({{"localhost"}, listener.port()}, {1, 2}, {after(Seconds(60)), interrupt});
    });
  });
}

TEST_CASE("An impostor of rank 0 neither learns the secret nor is accepted") {
  const Socket impostor = Socket::listen(IpAddress::loopback(), 0);
  on_threads(2, [&](int role) {
    if (role == 1) {
      expect_error(ErrorCode::peer_lost, {"differ in ROUNDEL_SECRET"},
                   [&] { rendezvous({{"::1"}, impostor.port()}, {1, 2}); });
      return;
    }
    const Socket client = accept_client(impostor);
    send_bytes(client.descriptor(), Handshake::make_challenge(kRendezvousName), within(60));
    const std::string request =
        receive_bytes(client.descriptor(), Handshake::kRequestBytes, within(60)).value();
    EXPECT(request.find("secret") == std::string::npos);
    // Its best attempt is to reflect the client's own signature.
    send_bytes(client.descriptor(), request.substr(request.size() - Key::kSignatureBytes),
               within(60));
    EXPECT(!receive_bytes(client.descriptor(), 1, within(60)));
  });
}

TEST_CASE("A relay between two ranks can neither read their messages nor change them") {
  const RendezvousAddress address = free_address();
  const Socket relay = Socket::listen(IpAddress::loopback(), 0);
  std::atomic<bool> has_begun = false;
  on_threads(3, [&](int role) {
    if (role < 2) {
      TcpRendezvous group =
          rendezvous(role == 0 ? address : RendezvousAddress{{"::1"}, relay.port()}, {role, 2});
      EXPECT(group.allgather("in confidence") == Names(2, "in confidence"));
      has_begun = true;
      expect_error(ErrorCode::peer_lost, {"broke off"}, [&] { group.allgather("again"); });
      return;
    }
    std::string relayed;
    const Socket member = accept_client(relay);
    const Socket first = connect_unauthenticated(address, &relayed);
    send_bytes(member.descriptor(), relayed, within(60));
    for (bool is_open = true; is_open; std::this_thread::yield()) {
      for (const auto& [from, to] : {std::pair(&member, &first), std::pair(&first, &member)}) {
        std::string bytes;
        is_open &= receive_more(from->descriptor(), bytes, 4096);
        relayed += bytes;
        if (has_begun && from == &member && !bytes.empty()) bytes.back() ^= 1;
        send_bytes(to->descriptor(), bytes, within(60));
      }
    }
    EXPECT(relayed.find("confidence") == std::string::npos);
  });
}

TEST_CASE("A key signs as RFC 4231 says") {
  const std::string signature = Key("Jefe").sign("what do ya want for nothing?");
  std::string digits;
  for (const unsigned char byte : signature) digits += fmt::format("{:02x}", byte);
  CHECK(digits == "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST_CASE("A rank that restarts before the rendezvous completes can rejoin") {
  const RendezvousAddress address = free_address();
  std::atomic<bool> has_restarted = false;
  on_threads(3, [&](int rank) {
    if (rank == 1) {
      connect_unauthenticated(address);
      expect_error(ErrorCode::peer_lost, {"rank 2 did not start"},
                   [&] { rendezvous(address, {1, 3}, within(1)); });
    }
    if (rank == 1) has_restarted = true;
    while (rank == 2 && !has_restarted) std::this_thread::yield();
    EXPECT(rendezvous(address, {rank, 3}).allgather(std::to_string(rank)) == Names{"0", "1", "2"});
  });
}

TEST_CASE("Every rank that connected learns which ranks are missing") {
  const RendezvousAddress address = free_address();
  on_threads(2, [&](int rank) {
    const auto expect_absent = [&](double seconds) {
      expect_error(ErrorCode::peer_lost, {"rank 2, 3 ", "ROUNDEL_START_TIMEOUT"},
                   [&] { rendezvous(address, {rank, 4}, within(seconds)); });
    };
    if (rank == 1) {
      connect_unauthenticated(address);
      expect_absent(0.7);  // Its own time runs out here, and rank 0's below.
    }
    expect_absent(rank == 0 ? 2 : 60);
  });
}

TEST_CASE("Ranks that disagree about size or rank all get the reason") {
  const RendezvousAddress address = free_address();
  on_threads(2, [&](int rank) {
    expect_error(ErrorCode::invalid_argument, {"is 2 on rank 0, but 3 on rank 1"},
                 [&] { rendezvous(address, {rank, 2 + rank}); });
  });
  on_threads(3, [&](int thread) {
    expect_error(ErrorCode::invalid_argument, {"two processes have ROUNDEL_RANK=1"},
                 [&] { rendezvous(address, {std::min(thread, 1), 3}); });
  });
}

TEST_CASE("A rendezvous address is parsed in all its usual spellings") {
  const RendezvousAddress address =
      RendezvousAddress::parse("TCP://pod-0.job.svc, 10.0.0.1,[FD00::0:1]:2000/");
  CHECK(address.hosts == Names{"pod-0.job.svc", "10.0.0.1", "fd00::1"});
  CHECK(address.text() == "tcp://pod-0.job.svc,10.0.0.1,[fd00::1]:2000");
  CHECK(RendezvousAddress::parse("tcp://localhost,127.0.1.1,[::1]:1").is_loopback());
  CHECK(!RendezvousAddress::parse("tcp://localhost,a:1").is_loopback());
  for (const char* text : {"a:1", "udp://a:1", "tcp://a", "tcp://a:", "tcp://a:0", "tcp://a:65536",
                           "tcp://a:1x", "tcp://:1", "tcp://a,:1", "tcp://::1:1", "tcp://[a]:1"}) {
    expect_error(ErrorCode::invalid_argument, {"ROUNDEL_RENDEZVOUS", text},
                 [&] { RendezvousAddress::parse(text); });
  }
}

TEST_CASE("Slurm's node lists are expanded") {
  CHECK(
      slurm_nodes("gpu[08-10,012],a,r[1-2]n[3,5]-ib", 99) ==
      Names{"gpu08", "gpu09", "gpu10", "gpu012", "a", "r1n3-ib", "r1n5-ib", "r2n3-ib", "r2n5-ib"});
  CHECK(slurm_nodes("n[7-4000000000]x[0-4000000000],b", 1) == Names{"n7x0"});
  for (const char* list : {"n[", "n[]", "n[3-1]", "n[1-]", "n[-1]", "n[a]", "n[1,]"}) {
    expect_error(ErrorCode::invalid_argument, {"SLURM_STEP_NODELIST"},
                 [&] { slurm_nodes(list, 9); });
  }
}

TEST_CASE("The rendezvous's decoders accept only what their encoders could have written") {
  std::mt19937 random(3);
  const auto damaged = [&](std::string bytes) {
    for (auto edits = 1 + (random() % 3); edits > 0 && !bytes.empty(); --edits) {
      const std::size_t reach = random() % 2 == 0 ? bytes.size() : std::min(bytes.size(), 12UL);
      const std::size_t at = bytes.size() - 1 - (random() % reach);
      const char byte = random() % 2 == 0 ? static_cast<char>(random()) : "[]:,-09"[random() % 7];
      bytes.replace(at, random() % 4 != 0 ? 1 : random() % 9, random() % 4 != 0 ? 1 : 0, byte);
    }
    return bytes;
  };
  const auto if_accepted = [](const auto& check) {
    try {
      check();
      return 1;
    } catch (const Error&) {
      return 0;
    }
  };
  int accepted = 0;
  constexpr int kRounds = 3000;
  for (int round = 0; round < kRounds; ++round) {
    const std::string status = damaged(encode_status({RendezvousStatus::Kind::timed_out, "why"}));
    if (const auto decoded = decode_status(status)) REQUIRE(encode_status(*decoded) == status);

    accepted += if_accepted([&] {
      const std::string bytes = damaged(Writer().put_text("ab").put_text("").put_text("c").bytes());
      Writer again;
      for (const std::string& message : decode_messages(bytes, 3)) again.put_text(message);
      REQUIRE(again.bytes() == bytes);
    });
    accepted += if_accepted([&] {
      const RendezvousAddress address =
          RendezvousAddress::parse(damaged("tcp://a.b,[fd00::1],1.2.3.4:80"));
      REQUIRE_NOTHROW(RendezvousAddress::parse(address.text()));
      REQUIRE(RendezvousAddress::parse(address.text()).hosts == address.hosts);
    });
    accepted += if_accepted([&] {
      const Names nodes = slurm_nodes(damaged("a[01-03,7]b[1-2],c"), 5);
      REQUIRE((!nodes.empty() && nodes.size() <= 5));
    });
  }
  CHECK((accepted > kRounds / 10 && accepted < 3 * kRounds));
}

}  // namespace
}  // namespace roundel::test
