#include "core/error.h"
#include "transport/verbs.h"

namespace crossdock {

std::shared_ptr<Nic> Nic::open(const Settings& /*settings*/, const std::string& /*gpu_pci_path*/,
                               int /*seat*/) {
  throw Error(
      "Crossdock was built without verbs, so install libibverbs-dev or rdma-core-devel, 35 or newer, and "
      "reinstall it with pip install --force-reinstall --no-cache-dir");
}

}  // namespace crossdock
