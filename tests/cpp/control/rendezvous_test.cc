#include "control/bootstrap/tcp_rendezvous.h"

#include <poll.h>

#include <atomic>
#include <random>
#include <thread>

#include "base/errors.h"
#include "base/net/socket_io.h"
#include "base/wire.h"
#include "control/bootstrap/notice.h"
#include "control/bootstrap/rendezvous_parameters.h"
#include "support/catch.h"
#include "support/media.h"

namespace roundel::test {
namespace {

using Names = std::vector<std::string>;

Deadline within(double seconds) { return {after(Seconds(seconds)), {}}; }

RendezvousAddress free_place() {
  return {{"127.0.0.1"}, Socket::listen(IpAddress::loopback(), 0).port()};
}

TcpRendezvous meet(const RendezvousAddress& place, RankAndSize seat,
                   const Deadline& deadline = within(60),
                   const std::string& secret = "the secret") {
  return {place, [&] { return Key(secret); }, seat, "", deadline};
}

const std::size_t kChallengeBytes = Handshake::make_challenge(kRendezvousName).size();

/// A connection to rank 0 that has read the challenge.
Socket knock(const RendezvousAddress& place, std::string* challenge = nullptr) {
  for (const Deadline deadline = within(60); !deadline.has_passed();) {
    Socket socket = Socket::connect(IpAddress::loopback(), place.port);
    if (const auto heard = receive_bytes(socket.descriptor(), kChallengeBytes, within(5))) {
      if (challenge != nullptr) *challenge = *heard;
      return socket;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  fail(ErrorCode::system, "rank 0 never listened");
}

Socket await_caller(const Socket& listener) {
  pollfd watched{listener.get(), POLLIN, 0};
  poll(&watched, 1, 60000);
  return listener.accept();
}

TEST_CASE("Ranks of different paces meet again and again on one port") {
  const RendezvousAddress place = free_place();
  on_threads(4, [&](int rank) {
    for (int round = 0; round < 8; ++round) {
      if (rank == round % 4) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      TcpRendezvous group = meet(place, {rank, 4});
      const std::string tail(round, 'x');
      EXPECT(group.allgather(std::to_string(rank) + tail) ==
             Names{"0" + tail, "1" + tail, "2" + tail, "3" + tail});
      if (rank == (round + 1) % 4) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  });
}

TEST_CASE("Strangers at the TCP rendezvous neither get in nor hold up the job") {
  const RendezvousAddress place = free_place();
  on_threads(2, [&](int rank) {
    std::vector<Socket> strangers;
    if (rank == 1) {
      for (int silent = 0; silent < 300; ++silent) strangers.push_back(knock(place));
      // A member's request is of no use on another connection, whose challenge differs.
      std::string challenge;
      knock(place, &challenge);
      const std::string replayed = Handshake(Key("the secret"), challenge).make_request({1, 2});
      for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n\r\n"),
                                       std::string(300, '\xff'), replayed, replayed.substr(1)}) {
        send_bytes(strangers.emplace_back(knock(place)).descriptor(), bytes, within(60));
      }
      knock(place);
      expect_error(ErrorCode::peer_lost, {"differ in ROUNDEL_SECRET"},
                   [&] { meet(place, {1, 2}, within(60), "the secret!"); });
    }
    // Less than silent connections are given, so waiting one of them out would fail.
    TcpRendezvous group = meet(place, {rank, 2}, within(rank == 0 ? 60 : 8));
    EXPECT(group.allgather(std::to_string(rank)) == Names{"0", "1"});
  });
}

TEST_CASE("A server without the banner hears nothing from a rank") {
  const Socket listener = Socket::listen(IpAddress::loopback(), 0);
  std::atomic<bool> is_over = false;
  on_threads(2, [&](int role) {
    if (role == 0) {
      const Socket caller = await_caller(listener);
      send_bytes(caller.descriptor(), "SSH-2.0-OpenSSH_9.2p1 Debian\r\n", within(60));
      const bool heard = receive_bytes(caller.descriptor(), 1, within(60)).has_value();
      is_over = true;
      EXPECT(!heard);
      return;
    }
    const auto interrupt = [&] {
      if (is_over) fail(ErrorCode::system, "interrupted");
    };
    expect_error(ErrorCode::system, {"interrupted"}, [&] {
      meet({{"localhost"}, listener.port()}, {1, 2}, {after(Seconds(60)), interrupt});
    });
  });
}

TEST_CASE("An impostor of rank 0 neither learns the secret nor is believed") {
  const Socket impostor = Socket::listen(IpAddress::loopback(), 0);
  on_threads(2, [&](int role) {
    if (role == 1) {
      expect_error(ErrorCode::peer_lost, {"differ in ROUNDEL_SECRET"},
                   [&] { meet({{"::1"}, impostor.port()}, {1, 2}); });
      return;
    }
    const Socket caller = await_caller(impostor);
    send_bytes(caller.descriptor(), Handshake::make_challenge(kRendezvousName), within(60));
    const std::string request =
        receive_bytes(caller.descriptor(), Handshake::kRequestBytes, within(60)).value();
    EXPECT(request.find("secret") == std::string::npos);
    // The best that it has to offer is the caller's own signature.
    send_bytes(caller.descriptor(), request.substr(request.size() - Key::kSignatureBytes),
               within(60));
    EXPECT(!receive_bytes(caller.descriptor(), 1, within(60)));
  });
}

TEST_CASE("A relay between two ranks can neither read their messages nor change them") {
  const RendezvousAddress place = free_place();
  const Socket relay = Socket::listen(IpAddress::loopback(), 0);
  std::atomic<bool> has_begun = false;
  on_threads(3, [&](int role) {
    if (role < 2) {
      TcpRendezvous group =
          meet(role == 0 ? place : RendezvousAddress{{"::1"}, relay.port()}, {role, 2});
      EXPECT(group.allgather("in confidence") == Names(2, "in confidence"));
      has_begun = true;
      expect_error(ErrorCode::peer_lost, {"broke off"}, [&] { group.allgather("again"); });
      return;
    }
    std::string overheard;
    const Socket member = await_caller(relay);
    const Socket first = knock(place, &overheard);
    send_bytes(member.descriptor(), overheard, within(60));
    for (bool is_open = true; is_open; std::this_thread::yield()) {
      for (const auto& [from, to] : {std::pair(&member, &first), std::pair(&first, &member)}) {
        std::string bytes;
        is_open &= receive_more(from->descriptor(), bytes, 4096);
        overheard += bytes;
        if (has_begun && from == &member && !bytes.empty()) bytes.back() ^= 1;
        send_bytes(to->descriptor(), bytes, within(60));
      }
    }
    EXPECT(overheard.find("confidence") == std::string::npos);
  });
}

TEST_CASE("A key signs as RFC 4231 says") {
  const std::string signature = Key("Jefe").sign("what do ya want for nothing?");
  std::string digits;
  for (const unsigned char byte : signature) digits += fmt::format("{:02x}", byte);
  CHECK(digits == "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST_CASE("A rank that restarts before the job is complete takes its place again") {
  const RendezvousAddress place = free_place();
  std::atomic<bool> has_restarted = false;
  on_threads(3, [&](int rank) {
    if (rank == 1) {
      knock(place);
      expect_error(ErrorCode::peer_lost, {"rank 2 did not start"},
                   [&] { meet(place, {1, 3}, within(1)); });
    }
    if (rank == 1) has_restarted = true;
    while (rank == 2 && !has_restarted) std::this_thread::yield();
    EXPECT(meet(place, {rank, 3}).allgather(std::to_string(rank)) == Names{"0", "1", "2"});
  });
}

TEST_CASE("Every rank that came learns which ones did not") {
  const RendezvousAddress place = free_place();
  on_threads(2, [&](int rank) {
    const auto expect_absent = [&](double seconds) {
      expect_error(ErrorCode::peer_lost, {"rank 2, 3 ", "ROUNDEL_START_TIMEOUT"},
                   [&] { meet(place, {rank, 4}, within(seconds)); });
    };
    if (rank == 1) {
      knock(place);
      expect_absent(0.7);  // Its own time runs out here, and rank 0's below.
    }
    expect_absent(rank == 0 ? 2 : 60);
  });
}

TEST_CASE("Ranks that disagree about the job all hear why") {
  const RendezvousAddress place = free_place();
  on_threads(2, [&](int rank) {
    expect_error(ErrorCode::invalid_argument, {"is 2 on rank 0, but 3 on rank 1"},
                 [&] { meet(place, {rank, 2 + rank}); });
  });
  on_threads(3, [&](int thread) {
    expect_error(ErrorCode::invalid_argument, {"two processes have ROUNDEL_RANK=1"},
                 [&] { meet(place, {std::min(thread, 1), 3}); });
  });
}

TEST_CASE("A meeting place is read as people write it") {
  const RendezvousAddress place =
      RendezvousAddress::parse("TCP://pod-0.job.svc, 10.0.0.1,[FD00::0:1]:2000/");
  CHECK(place.hosts == Names{"pod-0.job.svc", "10.0.0.1", "fd00::1"});
  CHECK(place.text() == "tcp://pod-0.job.svc,10.0.0.1,[fd00::1]:2000");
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
    const std::string notice = damaged(encode_notice({Notice::Kind::gave_up, "why"}));
    if (const auto decoded = decode_notice(notice)) REQUIRE(encode_notice(*decoded) == notice);

    accepted += if_accepted([&] {
      const std::string bytes = damaged(Writer().put_text("ab").put_text("").put_text("c").bytes());
      Writer again;
      for (const std::string& message : decode_messages(bytes, 3)) again.put_text(message);
      REQUIRE(again.bytes() == bytes);
    });
    accepted += if_accepted([&] {
      const RendezvousAddress place =
          RendezvousAddress::parse(damaged("tcp://a.b,[fd00::1],1.2.3.4:80"));
      REQUIRE_NOTHROW(RendezvousAddress::parse(place.text()));
      REQUIRE(RendezvousAddress::parse(place.text()).hosts == place.hosts);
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
