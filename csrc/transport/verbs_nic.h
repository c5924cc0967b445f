#pragma once

#include "transport/nic_choice.h"
#include "transport/verbs.h"
#include "transport/verbs_library.h"

namespace crossdock {

// One end of a queue pair, as the other needs it.
struct QueuePairAddress {
  ibv_gid gid;
  uint32_t number;
  uint16_t lid;
  uint16_t mtu;
};

class VerbsNic : public Nic, public std::enable_shared_from_this<VerbsNic> {
 public:
  VerbsNic(ibv_device* device, const PortOffer& offer, Settings settings);

  [[nodiscard]] bool is_infiniband() const override { return infiniband_; }
  std::unique_ptr<Wire> make_wire(Switchboard switchboard, int ranks, const Region& region) override;

  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }

  [[nodiscard]] VerbsHandle<ibv_mr> register_memory(std::span<std::byte> bytes, unsigned access,
                                                    int dma_buf = -1) const;
  // Ready for receives to be posted. `capacity` becomes what the device gave.
  [[nodiscard]] VerbsHandle<ibv_qp> make_queue_pair(ibv_cq* completions, ibv_qp_cap& capacity) const;
  [[nodiscard]] QueuePairAddress address_of(const ibv_qp& pair) const;
  void connect(ibv_qp& pair, const QueuePairAddress& peer) const;

 private:
  Settings settings_;
  uint8_t port_;
  bool infiniband_;
  Gid gid_;
  VerbsHandle<ibv_context> context_;
  VerbsHandle<ibv_pd> domain_;
  ibv_device_attr limits_{};
  ibv_port_attr port_state_{};
};

}  // namespace crossdock
