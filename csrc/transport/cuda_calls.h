// Checked CUDA calls. The driver is reached through the runtime, so nothing links to libcuda.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/error.h"

namespace crossdock {

inline void check_cuda(cudaError_t result, const char* what) {
  if (result != cudaSuccess) {
    cudaGetLastError();
    throw Error(text(what, " failed: ", cudaGetErrorString(result)));
  }
}

template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kOldestDriver = 12000;
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, kOldestDriver, cudaEnableDefault), name);
  return reinterpret_cast<Function*>(function);
}

#define CROSSDOCK_DRIVER(name) ::crossdock::driver_function<decltype(name)>(#name)

inline void check_driver(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) {
    const char* cause = "unknown error";
    CROSSDOCK_DRIVER(cuGetErrorString)(result, &cause);
    throw Error(text(what, " failed: ", cause != nullptr ? cause : "unknown error"));
  }
}

#define CROSSDOCK_CUDA_CALL(name, ...) ::crossdock::check_cuda(name(__VA_ARGS__), #name)
#define CROSSDOCK_DRIVER_CALL(name, ...) ::crossdock::check_driver(CROSSDOCK_DRIVER(name)(__VA_ARGS__), #name)

// Zero for a stream that is not being captured into a graph.
inline uint64_t capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  CROSSDOCK_CUDA_CALL(cudaStreamGetCaptureInfo, stream, &status, &id);
  return status == cudaStreamCaptureStatusNone ? 0 : id;
}

}  // namespace crossdock
