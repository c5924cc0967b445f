// Ports on real wires. The hidden cases need RDMA devices, which tests/with-soft-roce provides.
#include <sys/socket.h>

#include "collectives.h"
#include "group.h"
#include "layer.h"
#include "transport/tcp_wire.h"
#ifdef CROSSDOCK_WITH_VERBS
#include "transport/verbs_nic.h"
#endif

namespace crossdock::test {
namespace {

using namespace std::chrono_literals;

Settings settings_for(NetworkChoice network, const std::string& nic = "") {
  return {.window_bytes = 2 * kMiB, .network = network, .nic = nic, .ack_timeout = 13};
}

template <class Done>
bool eventually(Done done) {
  const auto deadline = Clock::now() + 60s;
  for (Backoff backoff(true); !done(); backoff.pause()) {
    if (Clock::now() > deadline) {
      return false;
    }
  }
  return true;
}

// Rank 0 commands, and rank 1 receives.
class Link {
 public:
  static constexpr uint32_t kWindowBytes = 4 * kMiB;
  static constexpr uint32_t kBoardWords = 4096;

  explicit Link(const char* address, const std::array<std::shared_ptr<Nic>, 2>& nics = {},
                bool flush = false) {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it throws
    const Address local = Address::resolve(address).value();
    std::array<Switchboard, 2> switchboards{Switchboard(local, 0), Switchboard(local, 1)};
    contact = switchboards[1].contact();
    const std::vector<Contact> contacts{switchboards[0].contact(), contact};
    for (int rank = 0; rank < 2; ++rank) {
      switchboards[rank].learn(contacts);
      auto wire = nics[rank]
                      ? nics[rank]->make_wire(std::move(switchboards[rank]), 2, {windows[rank], -1, flush})
                      : std::make_unique<TcpWire>(std::move(switchboards[rank]), 2, windows[rank]);
      ports[rank] = std::make_unique<Port>(
          Port::Memory{unowned(windows[rank].data()), unowned(bytes_of(board)),
                       kBoardWords * sizeof(uint64_t), 1, std::make_shared<CommandQueue>()},
          std::move(wire));
    }
    std::ranges::generate(windows[0],
                          [random = std::minstd_rand(1)] mutable { return std::byte(random() >> 8); });
  }

  void command(Command command) {
    Command& slot = ports[0]->commands()->slots[posted_++ % CommandQueue::kSlots];
    REQUIRE(eventually([&] { return load_flag(slot.ready) == 0; }));
    command.peer = 1;
    std::memcpy(&slot, &command, offsetof(Command, ready));
    store_flag(slot.ready, 1);
    ports[0]->doorbell().ring();
  }

  // Random masks and lengths, many at once.
  void check_shipments(int rounds) {
    std::minstd_rand random(2);
    for (uint64_t round = 1; round <= static_cast<uint64_t>(rounds); ++round) {
      std::vector<std::vector<std::byte>> expected;
      for (uint32_t to = 0; expected.size() < 300 && to + kLongestCargo < kWindowBytes;) {
        const Command next{
            .notice = {{round}, static_cast<uint32_t>(expected.size() * sizeof round), 0, 0, 1},
            .from = static_cast<uint32_t>(random() % kMiB),
            .to = to,
            .row_bytes = static_cast<uint32_t>(random() % (random() % 16 == 0 ? 60000 : 300)),
            .note_bytes = static_cast<uint16_t>(random() % 2 * 16),
            .mask = static_cast<uint16_t>(random() % 4 == 0 ? 0x5555 : random()),
            .rows = Cargo::kMostRows};
        to += expected.emplace_back(cargo_of(next)).size();
        command(next);
      }
      auto landed = windows[1].begin();
      for (size_t i = 0; i < expected.size(); landed += std::ssize(expected[i++])) {
        REQUIRE(eventually([&] { return load_flag(board[i]) == round; }));
        REQUIRE(std::equal(expected[i].begin(), expected[i].end(), landed));
      }
    }
  }

  Port::News news_at(int rank) {
    std::vector<Port::News> news;
    REQUIRE(eventually([&] { return !(news = ports[rank]->take_news()).empty(); }));
    return news.front();
  }

  Contact contact{};
  std::array<std::vector<std::byte>, 2> windows{std::vector<std::byte>(kWindowBytes),
                                                std::vector<std::byte>(kWindowBytes)};
  std::vector<uint64_t> board = std::vector<uint64_t>(kBoardWords);
  std::array<std::unique_ptr<Port>, 2> ports;

 private:
  [[nodiscard]] std::vector<std::byte> cargo_of(const Command& command) const {
    std::vector<std::byte> cargo;
    const std::byte* from = &windows[0][command.from];
    for (const uint32_t pitch : {uint32_t{command.note_bytes}, command.row_bytes}) {
      for (int row = 0; row < command.rows; ++row, from += pitch) {
        cargo.insert(cargo.end(), from, from + (has_token(command.mask, row) ? pitch : 0));
      }
    }
    return cargo;
  }

  uint64_t posted_ = 0;
};

void check_refusals(Link& link) {
  SECTION("a notice beyond the board") {
    link.command({.notice = {{1}, Link::kBoardWords * sizeof(uint64_t), 0, 0, 1}});
    CHECK_THAT(link.news_at(1).words, Catch::Contains("does not fit a board"));
  }
  SECTION("a notice for a seat that is not there") {
    link.command({.notice = {{1}, 0, 0, 1, 1}});
    CHECK_THAT(link.news_at(1).words, Catch::Contains("does not fit a board"));
  }
  SECTION("a peer that is gone") {
    link.check_shipments(1);
    link.ports[1].reset();
    CHECK(eventually([&] {
      link.command({});
      return !link.ports[0]->take_news().empty();
    }));
  }
}

void check_engines(const std::string& hosts, const std::function<Settings(int)>& settings, size_t longest) {
  const Group group{hosts};
  on_threads(group.ranks(), [&](int rank) {
    cpu::Engine engine(group.meeting(rank), settings(rank));
    expect(engine.network() == std::string(settings(rank).network == NetworkChoice::kTcp ? "tcp" : "verbs"),
           "the wire");
    check_collectives(member_of(engine), {0, 3, longest});
    check_layers(member_of(engine), {{.experts = 9, .top_k = 3, .hidden = 700, .most_tokens = 50}});
  });
}

TEST_CASE("TCP carries shipments whole") { Link("127.0.0.1").check_shipments(5); }

TEST_CASE("TCP works over IPv6") {
  if (!Address::resolve("::1")) {
    WARN("skipped: this machine has no IPv6 loopback");
    return;
  }
  Link("::1").check_shipments(1);
}

TEST_CASE("a port refuses what does not fit") {
  Link link("127.0.0.1");
  check_refusals(link);
  SECTION("cargo beyond the window") {
    link.command({.to = Link::kWindowBytes - 3, .row_bytes = 4, .mask = 1, .rows = 1});
    CHECK_THAT(link.news_at(1).words, Catch::Contains("does not fit the window"));
  }
}

TEST_CASE("strangers neither stop nor delay a link") {
  Link link("127.0.0.1");
  std::vector<Descriptor> strangers;
  auto call = [&](const std::string& greeting) {
    const Descriptor& stranger = strangers.emplace_back(socket(AF_INET, SOCK_STREAM, 0));
    REQUIRE(connect(stranger.get(), link.contact.address.get(), link.contact.address.size()) == 0);
    REQUIRE(send(stranger.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL) == std::ssize(greeting));
  };
  call("");
  strangers.clear();
  // Rank 0 of another job, and a huge length.
  call(std::string(200, '\0'));
  call(std::string(200, '\xff'));
  call("abc");
  for (int silent = 0; silent < 100; ++silent) {
    call("");
  }
  link.check_shipments(1);
  CHECK(link.ports[1]->take_news().empty());
  char answer = 0;
  CHECK(recv(strangers[0].get(), &answer, 1, 0) <= 0);
}

TEST_CASE("engines work over TCP") {
  check_engines(GENERATE("ab", "abbab"), [](int) { return settings_for(NetworkChoice::kTcp); }, 150'000);
}

TEST_CASE("a rank that vanishes in mid-operation is named on every host") {
  const Group group{"abab"};
  on_threads(group.ranks(), [&](int rank) {
    Mesh mesh(group.meeting(rank));
    const Layout layout = Layout::across_hosts(2 * kMiB, group.ranks());
    Network::Memory memory{share_host_windows(mesh, 2 * kMiB), share_host_windows(mesh, layout.board_bytes()),
                           std::make_shared<CommandQueue>()};
    auto port = Network(mesh, settings_for(NetworkChoice::kTcp), "").open(memory);
    // Without a monitor it says no goodbye. Rank 0 is neither its neighbour nor its gateway.
    if (rank == 3) {
      return;
    }
    const auto status = std::make_unique<Status>();
    Monitor monitor(std::move(mesh), std::move(port), *status, false);
    if (rank != 0) {
      expect(eventually([&] { return load_flag(status->lost) == 4; }), "the loss");
      monitor.fail(Error("lost", {3}));
    }
    expect(eventually([&] { return load_flag(status->abort) != 0; }), "the abort");
    expect_error([&] { monitor.check(); }, {3}, "lost");
  });
}

std::array<std::shared_ptr<Nic>, 2> open_nics(const char* first, const char* second) {
  return {Nic::open(settings_for(NetworkChoice::kVerbs, first), "", 0),
          Nic::open(settings_for(NetworkChoice::kVerbs, second), "", 0)};
}

TEST_CASE("verbs carry shipments whole", "[.verbs]") {
  const bool flush = GENERATE(false, true);
  Link("127.0.0.1", open_nics("rxe0", "rxe0"), flush).check_shipments(2);
}

TEST_CASE("verbs carry shipments whole when packets are lost", "[.verbs]") {
  Link("127.0.0.1", open_nics("lossy0", "lossy1")).check_shipments(1);
}

TEST_CASE("a verbs port refuses what does not fit", "[.verbs]") {
  Link link("127.0.0.1", open_nics("rxe0", "rxe0"));
  check_refusals(link);
  SECTION("cargo beyond the window") {
    link.command({.to = Link::kWindowBytes - 3, .row_bytes = 4, .mask = 1, .rows = 1});
    CHECK_THAT(link.news_at(0).words, Catch::Contains("failed on RDMA"));
  }
}

TEST_CASE("engines work over verbs", "[.verbs]") {
  check_engines("aba", [](int) { return settings_for(NetworkChoice::kVerbs, "rxe0"); }, 60'000);
}

TEST_CASE("engines work over verbs when packets are lost", "[.verbs]") {
  check_engines(
      "ab", [](int rank) { return settings_for(NetworkChoice::kVerbs, text("lossy", rank)); }, 60'000);
}

#ifdef CROSSDOCK_WITH_VERBS
// Soft-RoCE gives its numbers out in turn.
TEST_CASE("queue pair numbers may exceed 16 bits", "[.numbers]") {
  const auto nic = std::dynamic_pointer_cast<VerbsNic>(open_nics("rxe0", "rxe0")[0]);
  const auto completions =
      own(verbs().ibv_create_cq(nic->context(), 1, nullptr, nullptr, 0), verbs().ibv_destroy_cq, "a queue");
  for (ibv_qp_cap capacity{1, 1, 1, 1, 0};
       nic->make_queue_pair(completions.get(), capacity)->qp_num <= 65535;) {
  }
  check_engines("aba", [](int) { return settings_for(NetworkChoice::kVerbs, "rxe0"); }, 60'000);
  ibv_qp_cap capacity{1, 1, 1, 1, 0};
  CHECK(nic->make_queue_pair(completions.get(), capacity)->qp_num > 65535);
}
#endif

void check_fallback(const std::array<const char*, 2>& nics, const char* why) {
  for (const NetworkChoice network : {NetworkChoice::kAuto, NetworkChoice::kVerbs}) {
    const Group group{"ab"};
    on_threads(2, [&](int rank) {
      try {
        cpu::Engine engine(group.meeting(rank), settings_for(network, nics[rank]));
        expect(network == NetworkChoice::kAuto && engine.network() == std::string("tcp"), "TCP instead");
        check_collectives(member_of(engine), {5});
      } catch (const Error& error) {
        expect(network == NetworkChoice::kVerbs && std::strstr(error.what(), why) != nullptr, error.what());
      }
    });
  }
}

TEST_CASE("RDMA that is present but unusable is named", "[.verbs]") {
  check_fallback({"rxe0", "down0"}, "down0:1: the port is down");
  check_fallback({"rxe0", "mlx5_9"}, "CROSSDOCK_NIC='mlx5_9'");
  check_fallback({"rxe0", "cut0"}, "failed on RDMA");
}

TEST_CASE("a low memlock is named", "[.memlock]") { check_fallback({"rxe0", "rxe0"}, "ulimit -l"); }

}  // namespace
}  // namespace crossdock::test
