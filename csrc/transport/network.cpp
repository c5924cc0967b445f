#include "transport/network.h"

#include <algorithm>
#include <filesystem>

#include "transport/tcp_wire.h"

namespace crossdock {
namespace {

// What a rank tells the others before they choose a wire.
struct Wish {
  NetworkChoice choice;
  bool has_hardware;
};

bool has_rdma_hardware() {
  std::error_code missing;
  return !std::filesystem::is_empty("/sys/class/infiniband", missing) && !missing;
}

// This host's address on the route to `target`, unless that says nothing about the way to other hosts.
Address source_for(const std::optional<Address>& target) {
  const auto source = target ? target->source() : std::nullopt;
  const bool tells = source && !source->is_loopback() && !source->is_link_local() &&
                     source->describe() != target->describe();
  return tells ? *source : Address();
}

}  // namespace

Error link_error(const Roster& roster, int peer, const std::string& cause) {
  const std::string me = roster.describe({roster.rank});
  return peer < 0 ? roster.error(text("the network of ", me, " broke: ", cause), {roster.rank})
                  : roster.error(text("the link between ", me, " and ", roster.describe({peer}), " ", cause),
                                 {peer});
}

Address address_towards_store(const Settings& settings, const std::string& store_host) {
  const Address source = store_host.empty() ? Address() : source_for(Address::resolve(store_host));
  if (source.family() == AF_UNSPEC || settings.ifname.empty()) {
    return source;
  }
  try {
    return address_named(list_interfaces(), settings.ifname);
  } catch (const Error&) {
    // The set-up reports that to all ranks.
    return {};
  }
}

Network::Network(Mesh& mesh, const Settings& settings, const std::string& gpu_pci_path)
    : mesh_(mesh), address_(choose_address(settings)) {
  if (!mesh.is_one_machine()) {
    mesh.open_beacon(address_);
  }
  choose_wire(settings, gpu_pci_path);
}

Address Network::choose_address(const Settings& settings) {
  Address mine;
  mesh_.require([&] {
    if (!settings.ifname.empty()) {
      mine = address_named(list_interfaces(), settings.ifname);
    } else if (mesh_.is_one_machine()) {
      mine = Address::resolve("127.0.0.1").value_or(Address::resolve("::1").value_or(Address()));
    } else if (!mesh_.store_host().empty()) {
      mine = source_for(Address::resolve(mesh_.store_host()));
    }
  });
  // The store's own host follows the route to another host.
  const std::vector<Address> addresses = mesh_.gather(mine);
  if (std::ranges::none_of(addresses, [](const Address& address) { return address.family() == AF_UNSPEC; })) {
    return mine;
  }
  mesh_.require([&] {
    for (const Address& other : addresses) {
      if (mine.family() == AF_UNSPEC && other.family() != AF_UNSPEC) {
        mine = source_for(other);
      }
    }
    if (mine.family() == AF_UNSPEC) {
      mine = likeliest_address(list_interfaces());
    }
  });
  return mine;
}

void Network::choose_wire(const Settings& settings, const std::string& gpu_pci_path) {
  const Roster& roster = mesh_.roster();
  const std::vector<Wish> wishes =
      mesh_.gather(Wish{settings.network, has_rdma_hardware() || !settings.nic.empty()});
  auto first_for = [&](NetworkChoice choice) {
    return static_cast<int>(std::ranges::find(wishes, choice, &Wish::choice) - wishes.begin());
  };
  const std::vector<int> firsts{first_for(NetworkChoice::kVerbs), first_for(NetworkChoice::kTcp)};
  verbs_required_ = firsts[0] < roster.size();
  const bool tcp_required = firsts[1] < roster.size();
  if (verbs_required_ && tcp_required) {
    throw roster.error(
        text(roster.describe(firsts), " ask for verbs and tcp; give all ranks the same CROSSDOCK_NETWORK"),
        firsts);
  }
  if (tcp_required || (!verbs_required_ && std::ranges::none_of(wishes, &Wish::has_hardware))) {
    return;
  }
  if (const auto error = mesh_.attempt([&] { nic_ = Nic::open(settings, gpu_pci_path, mesh_.seat()); })) {
    give_up_verbs(*error);
    return;
  }
  const std::vector<uint8_t> infiniband = mesh_.gather<uint8_t>(nic_->is_infiniband() ? 1 : 0);
  if (const auto other = std::ranges::find(infiniband, 1 - infiniband[0]); other != infiniband.end()) {
    const std::vector<int> ranks{0, static_cast<int>(other - infiniband.begin())};
    give_up_verbs(roster.error(
        text("of ", roster.describe(ranks), ", one has InfiniBand and the other RoCE; set CROSSDOCK_NIC"),
        ranks));
  }
}

void Network::give_up_verbs(const Error& why) {
  nic_.reset();
  if (verbs_required_) {
    throw Error(text(why.what(), " (CROSSDOCK_NETWORK=verbs rules out TCP)"), why.ranks());
  }
  static std::atomic<bool> said = false;
  say_once(said, why, "Using TCP instead of RDMA; CROSSDOCK_NETWORK=tcp silences this.");
}

void Network::say_once(std::atomic<bool>& said, const Error& why, const char* instead) const {
  if (mesh_.roster().rank == 0 && !said.exchange(true)) {
    say(why.what(), ". ", instead);
  }
}

std::unique_ptr<Port> Network::connect(const Memory& memory) {
  const Roster& roster = mesh_.roster();
  const Atlas& atlas = *mesh_.atlas();
  std::optional<Switchboard> switchboard;
  mesh_.require([&] { switchboard.emplace(address_, roster.rank); });
  // NOLINTBEGIN(bugprone-unchecked-optional-access): require has thrown if it is empty
  switchboard->learn(mesh_.gather(switchboard->contact()));

  const uint64_t bytes = memory.windows.bytes_each;
  const std::span window(memory.windows.for_nic + (mesh_.seat() * bytes), bytes);
  std::unique_ptr<Port> port;
  mesh_.require([&] {
    auto wire = nic_ ? nic_->make_wire(std::move(*switchboard), roster.size(),
                                       {window, memory.dma_buf, memory.needs_flush})
                     : std::make_unique<TcpWire>(std::move(*switchboard), roster.size(), window);
    port = std::make_unique<Port>(Port::Memory{.window = {memory.windows.first, window.data()},
                                               .boards = {memory.boards.first, memory.boards.for_nic},
                                               .board_bytes = memory.boards.bytes_each,
                                               .seats = mesh_.seats(),
                                               .commands = memory.commands},
                                  std::move(wire));
  });
  // NOLINTEND(bugprone-unchecked-optional-access)

  // Every operation needs the links to the gateways. Others are made when a command first needs them.
  std::vector<int> gateways;
  for (int host = 0; host < atlas.hosts(); ++host) {
    if (host != atlas.host_of(roster.rank)) {
      gateways.push_back(atlas.gateway(roster.rank, host));
    }
  }
  std::vector<int> wards;
  for (int lane = 0; lane < atlas.lanes(atlas.host_of(roster.rank)); ++lane) {
    if (const int ward = atlas.ward(roster.rank, lane); ward != Atlas::kNobody && ward != roster.rank) {
      wards.push_back(ward);
    }
  }
  // Early enough to tell the others.
  const auto deadline = Clock::now() + (mesh_.time_left() / 2);
  mesh_.require([&] {
    try {
      port->connect(gateways, wards, [&] { return mesh_.is_called_off() || Clock::now() > deadline; });
    } catch (const LinkError& error) {
      throw Error(error.peer < 0 ? error.what()
                                 : text("the link to ", roster.describe({error.peer}), " ", error.what()));
    }
    if (!wards.empty() && memory.probe_landed && !memory.probe_landed()) {
      throw Error("a write from the network was lost on its way to the GPU");
    }
  });
  return port;
}

std::unique_ptr<Port> Network::try_gpu_memory(const Memory& memory) {
  try {
    return connect(memory);
  } catch (const SharedError& error) {
    static std::atomic<bool> said = false;
    say_once(said, error,
             "Using host memory instead of GPUDirect RDMA; CROSSDOCK_PEER_ACCESS=0 silences this.");
    return nullptr;
  }
}

std::unique_ptr<Port> Network::open(const Memory& memory) {
  if (uses_verbs()) {
    try {
      return connect(memory);
    } catch (const SharedError& error) {
      give_up_verbs(error);
    }
  }
  return connect(memory);
}

}  // namespace crossdock
