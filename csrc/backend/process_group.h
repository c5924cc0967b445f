#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/backend.h"

namespace crossdock {

// Only names the group and hands both devices to one Backend. Overriding the collectives here
// would bypass the dispatcher, which functional collectives, DeviceMesh and FSDP2 rely on.
class ProcessGroup : public c10d::ProcessGroup {
 public:
  ProcessGroup(c10::intrusive_ptr<c10d::Store> store, const c10::intrusive_ptr<Backend>& backend)
      : c10d::ProcessGroup(std::move(store), backend->getRank(), backend->getSize()) {
    for (const auto device : {at::kCPU, at::kCUDA}) {
      setBackend(device, BackendType::CUSTOM, backend);
    }
    setDefaultBackend(BackendType::CUSTOM);
  }

  [[nodiscard]] const std::string getBackendName() const override { return kBackendName; }
};

}  // namespace crossdock
