// All inline PTX of the executors.
#pragma once

#include <cstddef>
#include <cstdint>

namespace crossdock::gpu::ptx {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasBulkCopies = true;
#define CROSSDOCK_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kHasBulkCopies = false;
#define CROSSDOCK_HOPPER_ASM(...) __builtin_unreachable()
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ __forceinline__ void barrier(int id, int threads) {
  __syncwarp();
  asm volatile("barrier.sync.aligned %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ bool barrier_all(int id, int threads, bool vote) {
  uint32_t result;
  __syncwarp();
  asm volatile(
      "{ .reg .pred mine, all; setp.ne.u32 mine, %3, 0;"
      "barrier.red.and.aligned.pred all, %1, %2, mine; selp.u32 %0, 1, 0, all; }"
      : "=r"(result)
      : "r"(id), "r"(threads), "r"(uint32_t{vote})
      : "memory");
  return result != 0;
}

__device__ __forceinline__ void prefetch(const std::byte* data) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
}

// A kernel may be launched before its predecessor has ended. It then waits here, before it touches memory.
__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Policies for L2.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t evict_normal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t evict_last() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void store(std::byte* to, uint4 value, uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy));
}

// Drops a line from L2 without writing it back. It counts as a write of undefined data.
__device__ __forceinline__ void discard_line(const std::byte* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Sixteen bytes to shared memory, without passing through registers.
__device__ __forceinline__ void load_async(std::byte* to, const std::byte* from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void await_async_loads() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Bulk copies run in the async proxy. This orders them after the ordinary accesses, to any memory,
// that happened before it; a barrier or an acquire alone does not. Naming no state space would mean the
// same, but compiles to a fence of the whole GPU.
__device__ __forceinline__ void fence_before_bulk() {
  CROSSDOCK_HOPPER_ASM("fence.proxy.async.global; fence.proxy.async.shared::cta;" :: : "memory");
}

__device__ __forceinline__ void init_arrivals(uint64_t& arrivals) {
  CROSSDOCK_HOPPER_ASM("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&arrivals)) : "memory");
}

__device__ __forceinline__ void bulk_load(std::byte* to, const std::byte* from, uint32_t bytes,
                                          uint64_t& arrivals, uint64_t policy) {
  CROSSDOCK_HOPPER_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&arrivals)), "l"(policy) : "memory");
}

// Ends the phase once `bytes` have been loaded, whether the loads began before this or after.
__device__ __forceinline__ void expect_bytes(uint64_t& arrivals, uint32_t bytes) {
  CROSSDOCK_HOPPER_ASM(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&arrivals)),
      "r"(bytes) : "memory");
}

// Needs no deadline: the loads depend on no peer.
__device__ __forceinline__ void await_bulk_loads(uint64_t& arrivals, uint32_t phase) {
  for (uint32_t done = 0; done == 0;) {  // NOLINT(bugprone-infinite-loop): the assembly sets it
    CROSSDOCK_HOPPER_ASM(
        "{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2;"
        "selp.u32 %0, 1, 0, over; }" : "=r"(done) : "r"(shared_address(&arrivals)),
        "r"(phase) : "memory");
  }
}

__device__ __forceinline__ void bulk_store(std::byte* to, const std::byte* from, uint32_t bytes,
                                           uint64_t policy) {
  CROSSDOCK_HOPPER_ASM(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes), "l"(policy) : "memory");
}

// Both wait for this thread's bulk stores: to have read their source, and to have ended.
__device__ __forceinline__ void await_bulk_store_reads() {
  CROSSDOCK_HOPPER_ASM("cp.async.bulk.wait_group.read 0;" :: : "memory");
}

__device__ __forceinline__ void await_bulk_stores() {
  CROSSDOCK_HOPPER_ASM("cp.async.bulk.wait_group 0;" :: : "memory");
}

}  // namespace crossdock::gpu::ptx
