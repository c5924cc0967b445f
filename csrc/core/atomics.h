// The only accesses to memory that another rank, executor or the host may touch at the same time.
#pragma once

#include <atomic>

#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace crossdock {

#ifdef __CUDA_ARCH__
template <class T>
using SystemRef = cuda::atomic_ref<T, cuda::thread_scope_system>;
template <class T>
using LocalRef = cuda::atomic_ref<T, cuda::thread_scope_device>;
namespace order = cuda::std;
// The boundary between two kernels already orders one operation after the last.
inline constexpr auto kWordLoad = order::memory_order_relaxed;
inline constexpr auto kWordStore = order::memory_order_relaxed;
#else
template <class T>
using SystemRef = std::atomic_ref<T>;
template <class T>
using LocalRef = std::atomic_ref<T>;
namespace order = std;
inline constexpr auto kWordLoad = order::memory_order_acquire;
inline constexpr auto kWordStore = order::memory_order_release;
#endif

// A flag: what its writer did before the store is visible after the load.
template <class T>
CROSSDOCK_SHARED T load_flag(T& flag) {
  return SystemRef<T>(flag).load(order::memory_order_acquire);
}

template <class T>
CROSSDOCK_SHARED void store_flag(T& flag, std::type_identity_t<T> value) {
  SystemRef<T>(flag).store(value, order::memory_order_release);
}

// A word: it carries its whole meaning and vouches for nothing else in the same operation.
template <class T>
CROSSDOCK_SHARED T load_word(T& word) {
  return SystemRef<T>(word).load(kWordLoad);
}

template <class T>
CROSSDOCK_SHARED void store_word(T& word, std::type_identity_t<T> value) {
  SystemRef<T>(word).store(value, kWordStore);
}

// Makes flags of the words that this thread stores next. On the host they already are.
CROSSDOCK_SHARED void fence_before_words() {
#ifdef __CUDA_ARCH__
  cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
#endif
}

// Read-modify-writes are for a rank's private memory only, because PCIe may lack them.
template <class T>
CROSSDOCK_SHARED T add_relaxed(T& counter, std::type_identity_t<T> amount) {
  return LocalRef<T>(counter).fetch_add(amount, order::memory_order_relaxed);
}

template <class T>
CROSSDOCK_SHARED T add_ordered(T& counter, std::type_identity_t<T> amount) {
  return LocalRef<T>(counter).fetch_add(amount, order::memory_order_acq_rel);
}

// Stores `value` if the word holds `expected`, and returns what it held.
template <class T>
CROSSDOCK_SHARED T replace_if(T& word, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  LocalRef<T>(word).compare_exchange_strong(expected, value, order::memory_order_relaxed);
  return expected;
}

template <class T>
CROSSDOCK_SHARED void raise_to(T& word, std::type_identity_t<T> value) {
  for (T seen = 0; seen < value;) {
    const T found = replace_if(word, seen, value);
    seen = found == seen ? value : found;
  }
}

}  // namespace crossdock
