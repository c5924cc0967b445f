#include "transport/cuda_windows.h"

#include "transport/cuda_calls.h"

namespace crossdock {
namespace {

// A reference to physical GPU memory. A mapping holds one of its own.
class Allocation {
 public:
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    if (handle != 0) {
      release_(handle);
    }
  }

  CUmemGenericAllocationHandle handle = 0;

 private:
  decltype(cuMemRelease)* release_ = CROSSDOCK_DRIVER(cuMemRelease);
};

// An address range that allocations of one size are mapped into, in order.
class AddressRange {
 public:
  AddressRange(uint64_t bytes_each, int count) : bytes_each_(bytes_each), total_(bytes_each * count) {
    CROSSDOCK_DRIVER_CALL(cuMemAddressReserve, &first_, total_, 0, 0, 0);
  }
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange() {
    for (uint64_t offset = 0; offset < mapped_; offset += bytes_each_) {
      unmap_(first_ + offset, bytes_each_);
    }
    free_(first_, total_);
  }

  void append(const Allocation& allocation, CUmemLocation accessor) {
    const CUdeviceptr at = first_ + mapped_;
    CROSSDOCK_DRIVER_CALL(cuMemMap, at, bytes_each_, 0, allocation.handle, 0);
    mapped_ += bytes_each_;
    const CUmemAccessDesc access{accessor, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CROSSDOCK_DRIVER_CALL(cuMemSetAccess, at, bytes_each_, &access, 1);
  }

  [[nodiscard]] std::byte* first() const { return reinterpret_cast<std::byte*>(first_); }

 private:
  decltype(cuMemUnmap)* unmap_ = CROSSDOCK_DRIVER(cuMemUnmap);
  decltype(cuMemAddressFree)* free_ = CROSSDOCK_DRIVER(cuMemAddressFree);
  uint64_t bytes_each_;
  uint64_t total_;
  uint64_t mapped_ = 0;
  CUdeviceptr first_ = 0;
};

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Zero where the driver does not know it.
int attribute(CUdevice_attribute name, int device) {
  int value = 0;
  CROSSDOCK_DRIVER(cuDeviceGetAttribute)(&value, name, device);
  return value;
}

}  // namespace

std::optional<Windows> share_gpu_windows(Mesh& mesh, uint64_t bytes, int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kHandleType;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  properties.allocFlags.gpuDirectRDMACapable =
      mesh.spans_hosts() &&
      attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device) != 0;

  Allocation mine;
  CUresult created = CUDA_SUCCESS;
  mesh.require([&] {
    created = CROSSDOCK_DRIVER(cuMemCreate)(&mine.handle, bytes, &properties, 0);
    if (created == CUDA_ERROR_OUT_OF_MEMORY) {
      throw Error(describe_shortage(bytes, "the GPU is out of memory"));
    }
  });
  Descriptor exported;
  auto export_mine = [&] {
    check_driver(created, "cuMemCreate");
    int fd = -1;
    CROSSDOCK_DRIVER_CALL(cuMemExportToShareableHandle, &fd, mine.handle, kHandleType, 0);
    exported = Descriptor(fd);
  };
  if (mesh.attempt(export_mine)) {
    return std::nullopt;
  }
  const std::vector<Message> shared = mesh.exchange("", exported.get());

  std::shared_ptr<AddressRange> range;
  auto map_all = [&] {
    range = std::make_shared<AddressRange>(bytes, mesh.seats());
    for (int seat = 0; seat < mesh.seats(); ++seat) {
      Allocation theirs;
      if (seat != mesh.seat()) {
        CROSSDOCK_DRIVER_CALL(cuMemImportFromShareableHandle, &theirs.handle,
                              reinterpret_cast<void*>(intptr_t{shared[seat].attachment.get()}), kHandleType);
      }
      range->append(seat == mesh.seat() ? mine : theirs, properties.location);
    }
  };
  if (mesh.attempt(map_all)) {
    return std::nullopt;
  }
  return Windows{.first = {range, range->first()}, .bytes_each = bytes, .for_nic = range->first()};
}

Descriptor export_dma_buf(std::byte* window, uint64_t bytes) {
  int fd = -1;
  const CUresult result = CROSSDOCK_DRIVER(cuMemGetHandleForAddressRange)(
      &fd, reinterpret_cast<CUdeviceptr>(window), bytes, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  return Descriptor(result == CUDA_SUCCESS ? fd : -1);
}

// Other GPUs read a gateway's window too.
bool needs_rdma_flush(int device) {
  return attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, device) <
         CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES;
}

Windows share_pinned_windows(Mesh& mesh, uint64_t bytes) {
  const Windows host = share_host_windows(mesh, bytes);
  Windows pinned{.first = nullptr, .bytes_each = bytes, .for_nic = host.for_nic};
  mesh.require([&] {
    CROSSDOCK_CUDA_CALL(cudaHostRegister, host.first.get(), bytes * mesh.seats(), cudaHostRegisterMapped);
    const std::shared_ptr<std::byte> registration(
        host.first.get(), [mapping = host.first](std::byte* first) { cudaHostUnregister(first); });
    void* on_device = nullptr;
    CROSSDOCK_CUDA_CALL(cudaHostGetDevicePointer, &on_device, host.first.get(), 0);
    pinned.first = {registration, static_cast<std::byte*>(on_device)};
  });
  return pinned;
}

}  // namespace crossdock
