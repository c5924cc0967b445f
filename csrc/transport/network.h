#pragma once

#include "core/settings.h"
#include "transport/port.h"
#include "transport/verbs.h"
#include "transport/windows.h"

namespace crossdock {

// How the ranks of a group that spans hosts agree on a wire and connect. Every method is collective.
class Network {
 public:
  // What a port is to serve.
  struct Memory {
    Windows windows;
    Windows boards;
    std::shared_ptr<CommandQueue> commands;
    int dma_buf = -1;
    bool needs_flush = false;
    // For GPU memory: whether the word at kProbeOffset has become equal to the first.
    std::function<bool()> probe_landed;
  };

  // `gpu_pci_path` may be empty.
  Network(Mesh& mesh, const Settings& settings, const std::string& gpu_pci_path);

  // The same on all ranks.
  [[nodiscard]] bool uses_verbs() const { return nic_ != nullptr; }
  [[nodiscard]] const char* name() const { return uses_verbs() ? "verbs" : "tcp"; }

  // For windows in GPU memory. Returns nothing, on all ranks, where GPUDirect does not work.
  std::unique_ptr<Port> try_gpu_memory(const Memory& memory);
  // For windows in host memory.
  std::unique_ptr<Port> open(const Memory& memory);

 private:
  Address choose_address(const Settings& settings);
  void choose_wire(const Settings& settings, const std::string& gpu_pci_path);
  // Uses TCP from now on, or throws if the user asked for verbs.
  void give_up_verbs(const Error& why);
  void say_once(std::atomic<bool>& said, const Error& why, const char* instead) const;
  std::unique_ptr<Port> connect(const Memory& memory);

  Mesh& mesh_;
  Address address_;
  std::shared_ptr<Nic> nic_;
  bool verbs_required_ = false;
};

// Where other machines reach this rank, if the store is on another; else no address.
Address address_towards_store(const Settings& settings, const std::string& store_host);

// An error that says what became of the link to a peer, or with no peer, of this rank's port.
Error link_error(const Roster& roster, int peer, const std::string& cause);

}  // namespace crossdock
