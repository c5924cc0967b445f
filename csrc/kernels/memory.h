// A rank's private memory, on the current GPU or where that GPU can reach it.
#pragma once

#include <memory>

#include "transport/cuda_calls.h"

namespace crossdock::gpu {

template <class T>
std::shared_ptr<T> allocate_on_gpu(size_t count) {
  void* memory = nullptr;
  CROSSDOCK_CUDA_CALL(cudaMalloc, &memory, count * sizeof(T));
  return {static_cast<T*>(memory), cudaFree};
}

// Zeroed.
template <class T>
std::shared_ptr<T> allocate_pinned() {
  void* memory = nullptr;
  CROSSDOCK_CUDA_CALL(cudaHostAlloc, &memory, sizeof(T), cudaHostAllocMapped);
  return {new (memory) T{}, cudaFreeHost};
}

inline void copy_and_wait(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  CROSSDOCK_CUDA_CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, stream);
  CROSSDOCK_CUDA_CALL(cudaStreamSynchronize, stream);
}

}  // namespace crossdock::gpu
