// What a rank decides about its network, and the parser of what arrives.
#include <arpa/inet.h>

#include <set>

#include "group.h"
#include "transport/frames.h"
#include "transport/nic_choice.h"

namespace crossdock::test {
namespace {

Interface interface(const char* name, const char* number) {
  sockaddr_in v4{.sin_family = AF_INET};
  sockaddr_in6 v6{.sin6_family = AF_INET6};
  const bool is_v4 = inet_pton(AF_INET, number, &v4.sin_addr) == 1;
  inet_pton(AF_INET6, number, &v6.sin6_addr);
  return {name, Address(is_v4 ? reinterpret_cast<sockaddr*>(&v4) : reinterpret_cast<sockaddr*>(&v6))};
}

Gid gid(int index, const char* number, bool roce_v2 = true) {
  Gid made{{}, index, roce_v2};
  inet_pton(AF_INET6, number, made.address.data());
  return made;
}

TEST_CASE("an interface is never docker0 by accident") {
  std::vector interfaces{interface("lo", "127.0.0.1"), interface("docker0", "172.17.0.1"),
                         interface("eth0", "fe80::1")};
  CHECK_THROWS_WITH(likeliest_address(interfaces), Catch::EndsWith("CROSSDOCK_IFNAME to one of lo, docker0"));
  interfaces.push_back(interface("eth0", "2001:db8::1"));
  CHECK(likeliest_address(interfaces).describe() == "2001:db8::1");
  interfaces.push_back(interface("eth1", "192.0.2.7"));
  CHECK(likeliest_address(interfaces).describe() == "192.0.2.7");
  CHECK(address_named(interfaces, "docker0").describe() == "172.17.0.1");
  CHECK(address_named(interfaces, "eth0").describe() == "2001:db8::1");
  CHECK_THROWS_WITH(address_named(interfaces, "eth9"), Catch::EndsWith("lo, docker0, eth0, eth1"));
}

TEST_CASE("a GID is routable, wherever it is in the table") {
  PortOffer offer{.gids = {gid(0, "fe80::1", false), gid(1, "fe80::1"), gid(2, "::ffff:169.254.0.1"),
                           gid(11, "::ffff:192.0.2.1", false)}};
  CHECK_THROWS_WITH(choose_gid(offer), Catch::Contains("link-local"));
  offer.gids.push_back(gid(12, "2001:db8::1"));
  CHECK(choose_gid(offer).index == 12);
  offer.gids.push_back(gid(14, "::ffff:192.0.2.1"));
  CHECK(choose_gid(offer).index == 14);
  offer.infiniband = true;
  CHECK(choose_gid(offer).index == 0);
}

TEST_CASE("a NIC is the nearest to the GPU, and equals take turns") {
  std::vector<PortOffer> offers{{"eth", 1, "/pci0/a/x", false, {}},
                                {"ib2", 1, "/pci1/c/x", true, {}},
                                {"ib0", 1, "/pci0/a/y", true, {}},
                                {"ib1", 1, "/pci0/b/x", true, {}},
                                {"ib1", 2, "/pci0/b/x", true, {}}};
  auto first = [&](const char* gpu, int seat, const char* wanted = "") {
    return rank_ports(offers, gpu, seat, wanted).at(0).name();
  };
  CHECK(first("/pci0/a/x", 3) == "ib0:1");
  CHECK(first("/pci1/d/z", 0) == "ib2:1");
  CHECK(first("/pci0/b/z", 0) == "ib1:1");
  CHECK(first("/pci0/b/z", 1) == "ib1:2");
  CHECK(first("", 7) == "ib2:1");
  CHECK(first("/pci1/d/z", 0, "eth") == "eth:1");
  CHECK(first("", 0, "ib1:2") == "ib1:2");
  CHECK(rank_ports(offers, "", 0, "ib").empty());
  offers[1].gigabits = 400;
  CHECK(first("/pci0/a/x", 1) == "ib2:1");
}

TEST_CASE("every rank has one lane at one gateway of each host, within the limits") {
  std::minstd_rand random(GENERATE(1, 2, 3));
  const int hosts = GENERATE(5, 128, kMaxHosts);
  std::vector<std::string> places(kMaxRanks);
  std::ranges::generate(places, [&] { return text(random() % hosts); });
  const Atlas atlas(places);
  CHECK(atlas.most_lane_seats() < 2 * kMaxRanks);
  int wrong = 0;
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    wrong += atlas.gateway(rank, atlas.host_of(rank)) != rank ? 1 : 0;
    for (int host = 0; host < atlas.hosts(); ++host) {
      const int gateway = atlas.gateway(rank, host);
      wrong += atlas.host_of(gateway) != host || atlas.ward(gateway, atlas.lane(rank, host)) != rank ? 1 : 0;
    }
  }
  CHECK(wrong == 0);
  CHECK(Layout::across_hosts(kDefaultFarWindowBytes, kMaxRanks).board_bytes() <= 2 * kMiB);
}

TEST_CASE("a group past the limits is refused") {
  CHECK_THROWS_WITH(Atlas(std::vector<std::string>(kMaxSeats + 1)), Catch::Contains("256 ranks on a host"));
  std::vector<std::string> places(kMaxHosts + 1);
  std::ranges::generate(places, [host = 0] mutable { return text(host++); });
  CHECK_THROWS_WITH(Atlas(places), Catch::Contains("256 hosts"));
}

TEST_CASE("a rank reads two keys of the store for each step of a meeting, however many ranks there are") {
  const Group group{"abcdabcdabcdabcdabcdabcd"};
  on_threads(group.ranks(),
             [&](int rank) { expect(Mesh(group.meeting(rank)).gather(rank).back() == 23, "gather"); });
  CHECK(group.store->keys_read == size_t{2} * ((2 * group.ranks()) - 1));
}

struct Recorder : Wire::Receiver {
  void deliver(int /*peer*/, const Notice& notice) override { heard += text(notice.offset, ";"); }
  void hear(int /*peer*/, const std::string& words) override { heard += words + ";"; }
  void lose(int /*peer*/) override {}

  std::string heard;
};

constexpr uint32_t kFuzzedWindow = 10'000;

// What a stream means, read the slow way. Returns false at a bad frame.
bool interpret(std::string_view stream, std::string& window, std::string& heard) {
  for (Frame frame{}; stream.size() >= sizeof frame;) {
    std::memcpy(&frame, stream.data(), sizeof frame);
    const std::string_view body = stream.substr(sizeof frame, frame.bytes);
    if (frame.kind == Frame::Kind::kShipment && uint64_t{frame.to} + frame.bytes <= kFuzzedWindow) {
      window.replace(frame.to, body.size(), body);
      heard += body.size() == frame.bytes ? text(frame.notice.offset, ";") : "";
    } else if (frame.kind == Frame::Kind::kLastWords && frame.bytes <= kLongestLastWords) {
      heard += body.size() == frame.bytes ? text(body, ";") : "";
    } else {
      return false;
    }
    stream.remove_prefix(sizeof frame + body.size());
  }
  return true;
}

// Good frames, and then some damage, mostly to their heads.
std::string fuzzed_stream(std::minstd_rand& random) {
  std::string stream;
  std::vector<size_t> heads;
  for (uint32_t count = 1 + (random() % 12); count > 0; --count) {
    const auto bytes = static_cast<uint32_t>(random() % (random() % 4 == 0 ? kFuzzedWindow : 40));
    const Frame frame{random() % 5 == 0 ? Frame::Kind::kLastWords : Frame::Kind::kShipment,
                      {.offset = count},
                      random() % 2 == 0 ? kFuzzedWindow - bytes : 0,
                      bytes};
    heads.push_back(stream.size());
    stream.append(reinterpret_cast<const char*>(&frame), sizeof frame)
        .append(bytes, static_cast<char>(random()));
  }
  for (uint32_t wounds = random() % 4; wounds > 0; --wounds) {
    const size_t at =
        heads[random() % heads.size()] + (random() % 2 == 0 ? random() % sizeof(Frame) : 48 + (random() % 8));
    stream[at] = static_cast<char>(std::array<uint64_t, 3>{random(), 0xff, stream[at] + 1U}[random() % 3]);
  }
  return stream.substr(0, stream.size() - (random() % 4 == 0 ? random() % stream.size() : 0));
}

TEST_CASE("the frame parser takes any stream in any portions") {
  std::minstd_rand random(7);
  std::set<bool> outcomes;
  for (int trial = 0; trial < 5000; ++trial) {
    const std::string stream = fuzzed_stream(random);
    std::string expected_window(kFuzzedWindow, '.');
    std::string expected_heard;
    const bool good = interpret(stream, expected_window, expected_heard);

    std::vector<char> window(kFuzzedWindow, '.');
    FrameReader reader(0, std::as_writable_bytes(std::span(window)));
    Recorder recorder;
    bool accepted = true;
    try {
      for (size_t done = 0; done < stream.size();) {
        const size_t before = done;
        const size_t end = lesser(stream.size(), done + 1 + (random() % (random() % 2 == 0 ? 70 : 9000)));
        for (const iovec& space : reader.space()) {
          done += stream.copy(static_cast<char*>(space.iov_base), lesser(space.iov_len, end - done), done);
        }
        reader.took(done - before, recorder);
      }
    } catch (const LinkError&) {
      accepted = false;
    }
    outcomes.insert(accepted);
    CAPTURE(trial);
    REQUIRE((accepted == good && recorder.heard == expected_heard &&
             std::string_view(window.data(), window.size()) == expected_window));
  }
  CHECK(outcomes.size() == 2);
}

}  // namespace
}  // namespace crossdock::test
