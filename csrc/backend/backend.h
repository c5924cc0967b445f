#pragma once

#include <torch/headeronly/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend/queue.h"
#include "backend/torch_store.h"

namespace crossdock {

inline constexpr const char* kBackendName = "crossdock";

// One group, for CPU and CUDA tensors. Its calls are in collectives.cpp and messages.cpp.
class Backend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;

  struct Charter {
    c10::intrusive_ptr<c10d::Store> store;
    Roster roster;
    std::chrono::milliseconds timeout;
    Settings settings;
    std::string attempt;             // tells this start of the job from earlier ones on the same store
    std::shared_ptr<Lookout> world;  // of the default group, if that is another of Crossdock's
    bool is_world = false;
  };

  // Use this, so that shut_down_all knows of it.
  static c10::intrusive_ptr<Backend> create(const Charter& charter);
  static void shut_down_all(bool abort);
  // An operator takes no object, so it names its group by this number.
  [[nodiscard]] int64_t id() const { return id_; }
  static c10::intrusive_ptr<Backend> with_id(int64_t id);

  explicit Backend(const Charter& charter);
  ~Backend() override;

  [[nodiscard]] const std::string getBackendName() const override { return kBackendName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_; }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  [[nodiscard]] bool supportsSplitting() const override { return true; }
  // Needs no other rank: a group meets at its first operation. Returns null to those left out.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  [[nodiscard]] bool supportsShrinking() const override { return true; }
  // Works on a group that has failed.
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;

  [[nodiscard]] const std::string& attempt() const { return attempt_; }
  [[nodiscard]] const std::shared_ptr<Lookout>& world() const { return world_; }

  // A timeout below zero means the group's.
  WorkPtr submit(Call call, Body body);

  void reserve(at::Device device);
  void release();
  // Waits for the group's calls, and throws if one failed.
  void check();
  Traffic stats();
  // Where each rank is, with its `recent` last operations.
  std::string status(uint32_t recent);
  // Dispatches so far. Those with a capacity count apart, because a graph's replays of them go uncounted.
  std::atomic<uint32_t>& routings(bool with_capacity) { return routings_[with_capacity ? 1 : 0]; }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
#if TORCH_VERSION_MINOR >= 14
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& opts) override;
#endif
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  [[nodiscard]] bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

 private:
  // The calls between a thread's startCoalescing and endCoalescing.
  struct Batch {
    std::vector<Errand> errands;  // on CUDA, and yet to be launched
    std::vector<WorkPtr> works;
  };

  [[nodiscard]] Meeting meeting_for(const std::string& purpose) const;
  [[nodiscard]] BoundedStore bounded_store() const;
  [[nodiscard]] Charter charter_of_part(const std::string& name, const std::vector<int>& ranks) const;
  // These throw unless the group can take a call there.
  Queue& queue_for(at::Device device) const;
  Queue& admit(Call& call);
  WorkPtr post(const Errand& errand);
  WorkPtr launch(std::span<const Errand> errands);
  WorkPtr join_batch(WorkPtr work);
  // Collective.
  bool all_messages_are_matched();
  template <class CollectiveOptions>
  WorkPtr perform(const char* title, c10d::OpType type, const CollectiveOptions& opts,
                  std::vector<Request> requests);
  [[nodiscard]] uint16_t checked_root(int64_t root) const;
  // Throws if the group has failed, or cannot be used from here.
  void check_usable() const;
  [[nodiscard]] bool in_forked_child() const;

  c10::intrusive_ptr<Options> options_;
  Settings settings_;
  std::string attempt_;
  Meeting meeting_;
  std::shared_ptr<Lookout> world_;
  // The CPU's, then CUDA's if the build has it.
  std::vector<std::unique_ptr<Queue>> queues_;
  pid_t process_;
  int64_t id_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> calls_ = 0;
  std::array<std::atomic<uint32_t>, 2> routings_{};
  // Each send adds a hash of where it goes, and its recv takes that away.
  std::atomic<uint64_t> message_balance_ = 0;
  std::atomic<int> releases_ = 0;
  std::mutex released_mutex_;
  Traffic released_;
  std::mutex batches_mutex_;
  std::map<std::thread::id, Batch> batches_;
};

}  // namespace crossdock
