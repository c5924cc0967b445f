#include "transport/verbs_nic.h"

#include <cstring>
#include <filesystem>
#include <fstream>

#include "core/error.h"
#include "transport/verbs_wire.h"

namespace crossdock {
namespace {

ibv_port_attr query_port(ibv_context* context, int port) {
  ibv_port_attr state{};
  // The header's macro of this name would link to the library.
  const auto query = verbs().ibv_query_port;
  check_verbs(query(context, port, reinterpret_cast<_compat_ibv_port_attr*>(&state)), "ibv_query_port");
  return state;
}

VerbsHandle<ibv_context> open_device(ibv_device* device) {
  return own(verbs().ibv_open_device(device), verbs().ibv_close_device, "ibv_open_device");
}

std::vector<Gid> list_gids(ibv_context* context, int port, int count) {
  std::vector<Gid> gids;
  for (int index = 0; index < count; ++index) {
    // Empty entries are errors, and may come before valid ones.
    if (ibv_gid_entry entry{};
        verbs()._ibv_query_gid_ex(context, port, index, &entry, 0, sizeof entry) == 0) {
      gids.push_back({std::to_array(entry.gid.raw), index, entry.gid_type == IBV_GID_TYPE_ROCE_V2});
    }
  }
  return gids;
}

// Adds the device's active ports to `offers`, and the others to `problems`.
void list_ports(ibv_device* device, std::vector<PortOffer>& offers, std::string& problems) {
  const auto context = open_device(device);
  ibv_device_attr limits{};
  check_verbs(verbs().ibv_query_device(context.get(), &limits), "ibv_query_device");
  std::error_code ignored;
  const std::string path = std::filesystem::canonical(text(device->ibdev_path, "/device"), ignored);
  for (int port = 1; port <= limits.phys_port_cnt; ++port) {
    const ibv_port_attr state = query_port(context.get(), port);
    PortOffer offer{device->name, port, path, state.link_layer != IBV_LINK_LAYER_ETHERNET, {}};
    if (state.state != IBV_PORT_ACTIVE) {
      problems += text("; ", offer.name(), ": the port is down");
      continue;
    }
    offer.gids = list_gids(context.get(), port, state.gid_tbl_len);
    std::ifstream(text(device->ibdev_path, "/ports/", port, "/rate")) >> offer.gigabits;
    offers.push_back(offer);
  }
}

}  // namespace

std::shared_ptr<Nic> Nic::open(const Settings& settings, const std::string& gpu_pci_path, int seat) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(verbs().ibv_get_device_list(&count),
                                                                  verbs().ibv_free_device_list);
  if (!list || count == 0) {
    throw Error(
        "libibverbs finds no RDMA device (it needs ibverbs-providers, and a container needs "
        "/dev/infiniband)");
  }
  std::map<std::string, ibv_device*> devices;
  std::vector<PortOffer> offers;
  std::string names;
  std::string problems;
  auto attempt = [&](const std::string& name, const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      problems += text("; ", name, ": ", error.what());
    }
  };
  for (ibv_device* device : std::span(list.get(), count)) {
    devices[device->name] = device;
    names += text(names.empty() ? "" : ", ", device->name);
    attempt(device->name, [&] { list_ports(device, offers, problems); });
  }
  for (const PortOffer& offer : rank_ports(offers, gpu_pci_path, seat, settings.nic)) {
    std::shared_ptr<Nic> nic;
    attempt(offer.name(), [&] { nic = std::make_shared<VerbsNic>(devices[offer.device], offer, settings); });
    if (nic) {
      return nic;
    }
  }
  throw Error(text("no RDMA port",
                   settings.nic.empty() ? "" : text(" that fits CROSSDOCK_NIC='", settings.nic, "'"),
                   " is usable among the devices ", names, problems));
}

VerbsNic::VerbsNic(ibv_device* device, const PortOffer& offer, Settings settings)
    : settings_(std::move(settings)),
      port_(offer.port),
      infiniband_(offer.infiniband),
      gid_(choose_gid(offer)),
      context_(open_device(device)),
      domain_(own(verbs().ibv_alloc_pd(context()), verbs().ibv_dealloc_pd, "ibv_alloc_pd")),
      port_state_(query_port(context(), port_)) {
  check_verbs(verbs().ibv_query_device(context(), &limits_), "ibv_query_device");
  // EFA and iWARP devices are listed too, and fail here.
  const auto completions =
      own(verbs().ibv_create_cq(context(), 1, nullptr, nullptr, 0), verbs().ibv_destroy_cq, "ibv_create_cq");
  ibv_qp_cap capacity{1, 1, 1, 1, 0};
  const auto pair = make_queue_pair(completions.get(), capacity);
  connect(*pair, address_of(*pair));
  if (port_state_.max_msg_sz < kLongestCargo) {
    throw Error(text("it takes messages of only ", port_state_.max_msg_sz, " bytes"));
  }
}

std::unique_ptr<Wire> VerbsNic::make_wire(Switchboard switchboard, int ranks, const Region& region) {
  return std::make_unique<VerbsWire>(std::move(switchboard), ranks, shared_from_this(), region);
}

VerbsHandle<ibv_mr> VerbsNic::register_memory(std::span<std::byte> bytes, unsigned access,
                                              int dma_buf) const {
  const auto address = reinterpret_cast<uintptr_t>(bytes.data());
  ibv_mr* region = dma_buf < 0 ? nullptr
                               : verbs().ibv_reg_dmabuf_mr(domain_.get(), 0, bytes.size(), address, dma_buf,
                                                           static_cast<int>(access));
  if (region == nullptr) {
    // GPU memory needs nvidia-peermem for this.
    region = verbs().ibv_reg_mr_iova2(domain_.get(), bytes.data(), bytes.size(), address, access);
  }
  return own(region, verbs().ibv_dereg_mr, "registering memory");
}

VerbsHandle<ibv_qp> VerbsNic::make_queue_pair(ibv_cq* completions, ibv_qp_cap& capacity) const {
  ibv_qp_init_attr wanted{
      .send_cq = completions, .recv_cq = completions, .cap = capacity, .qp_type = IBV_QPT_RC};
  auto pair =
      own(verbs().ibv_create_qp(domain_.get(), &wanted), verbs().ibv_destroy_qp, "making an RC queue pair");
  capacity = wanted.cap;
  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_INIT;
  state.pkey_index = settings_.pkey_index;
  state.port_num = port_;
  state.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  check_verbs(verbs().ibv_modify_qp(pair.get(), &state,
                                    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
              "initialising a queue pair");
  return pair;
}

QueuePairAddress VerbsNic::address_of(const ibv_qp& pair) const {
  QueuePairAddress address{{}, pair.qp_num, port_state_.lid, static_cast<uint16_t>(port_state_.active_mtu)};
  std::memcpy(address.gid.raw, gid_.address.data(), gid_.address.size());
  return address;
}

void VerbsNic::connect(ibv_qp& pair, const QueuePairAddress& peer) const {
  const QueuePairAddress mine = address_of(pair);
  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_RTR;
  state.path_mtu = static_cast<ibv_mtu>(lesser(mine.mtu, peer.mtu));
  state.dest_qp_num = peer.number;
  state.max_dest_rd_atomic = 1;
  state.min_rnr_timer = 4;  // 40 microseconds
  ibv_ah_attr& path = state.ah_attr;
  path.port_num = port_;
  path.dlid = peer.lid;
  path.sl = settings_.service_level;
  // Within an InfiniBand subnet the LID is enough.
  path.is_global = !infiniband_ || (port_state_.flags & IBV_QPF_GRH_REQUIRED) != 0 ||
                   mine.gid.global.subnet_prefix != peer.gid.global.subnet_prefix;
  path.grh.dgid = peer.gid;
  path.grh.sgid_index = gid_.index;
  path.grh.hop_limit = UINT8_MAX;
  path.grh.traffic_class = settings_.traffic_class;
  // RoCE looks up the peer's hardware address here, which can time out when all hosts do so at once.
  int code = ETIMEDOUT;
  for (int tries = 0; code == ETIMEDOUT && tries < 5; ++tries) {
    code = verbs().ibv_modify_qp(&pair, &state,
                                 IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  }
  check_verbs(code, "connecting a queue pair");

  state.qp_state = IBV_QPS_RTS;
  state.timeout = settings_.ack_timeout;
  state.retry_cnt = 6;  // 7 may mean for ever
  state.rnr_retry = 7;  // for ever: a slow receiver is a matter for the deadline
  state.max_rd_atomic = 1;
  check_verbs(verbs().ibv_modify_qp(&pair, &state,
                                    IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
              "starting a queue pair");
}

}  // namespace crossdock
