// Send and recv, and batches of calls.
#include <c10/util/hash.h>

#include <algorithm>

#include "backend/backend.h"
#include "backend/request.h"

namespace crossdock {
namespace {

class BatchWork : public c10d::Work {
 public:
  explicit BatchWork(std::vector<WorkPtr> members)
      : Work(-1, c10d::OpType::COALESCED), members_(std::move(members)) {}

  bool isCompleted() override {
    return std::ranges::all_of(members_, [](const WorkPtr& work) { return work->isCompleted(); });
  }

  [[nodiscard]] bool isSuccess() const override { return !exception(); }

  [[nodiscard]] std::exception_ptr exception() const override {
    const auto failed =
        std::ranges::find_if(members_, [](const WorkPtr& work) { return !!work->exception(); });
    return failed != members_.end() ? (*failed)->exception() : nullptr;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    return std::ranges::all_of(members_, [&](const WorkPtr& work) { return work->wait(timeout); });
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(
        c10::FutureType::create(c10::ListType::ofTensors()));
    for (const WorkPtr& work : members_) {
      futures.push_back(work->getFuture());
    }
    return c10::collectAll(futures);
  }

 private:
  std::vector<WorkPtr> members_;
};

}  // namespace

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return post({true, peer, tag, only_one(tensors)});
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  TORCH_CHECK_VALUE(peer >= 0, "the source must be one of the group's ", size_, " ranks, not ", peer);
  return post({false, peer, tag, only_one(tensors)});
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return post({false, Errand::kAnyone, tag, only_one(tensors)});
}

WorkPtr Backend::post(const Errand& errand) {
  const at::Device device = errand.tensor.device();
  std::unique_lock lock(batches_mutex_);
  // A batch that is refused ends here, because PyTorch will not end it.
  auto batch = batches_.extract(std::this_thread::get_id());
  lock.unlock();
  const bool anyone = !errand.sends && errand.peer == Errand::kAnyone;
  TORCH_CHECK_VALUE(anyone || (errand.peer >= 0 && errand.peer < size_), "the ",
                    errand.sends ? "destination" : "source", " must be one of the group's ", size_,
                    " ranks, not ", errand.peer);
  TORCH_CHECK_VALUE(!anyone || device.is_cpu(), "a recv from any source takes only CPU tensors");
  check_strided(errand.tensor);
  queue_for(device);
  ++calls_;

  WorkPtr work;
  if (batch && device.is_cuda()) {
    std::vector<Errand>& errands = batch.mapped().errands;
    TORCH_CHECK_VALUE(errands.empty() || errands[0].tensor.device() == device,
                      "the tensors of a batch must be on one device");
    errands.push_back(errand);
  } else {
    work = launch({&errand, 1});
  }
  if (batch) {
    lock.lock();
    batches_.insert(std::move(batch));
    lock.unlock();
  }
  return join_batch(work);
}

WorkPtr Backend::launch(std::span<const Errand> errands) {
  const at::Device device = errands[0].tensor.device();
  WorkPtr work = queue_for(device).post(errands, options_->timeout);
  for (const Errand& errand : errands) {
    const uint64_t place = ((errand.sends ? errand.peer : rank_) * 2) + (device.is_cuda() ? 1 : 0);
    const uint64_t hash = c10::twang_mix64((place << 32) | static_cast<uint32_t>(errand.tag));
    message_balance_ += errand.sends ? hash : -hash;
    meeting_.lookout->journal().record(
        {.on_gpu = device.is_cuda(),
         .mail = errand.sends ? Mail::Kind::kSend : Mail::Kind::kRecv,
         .peer = errand.peer < 0 ? -1 : meeting_.roster.global_ranks[errand.peer],
         .envelope = errand.envelope()});
  }
  return work;
}

WorkPtr Backend::join_batch(WorkPtr work) {
  if (work) {
    const std::scoped_lock lock(batches_mutex_);
    if (const auto batch = batches_.find(std::this_thread::get_id()); batch != batches_.end()) {
      batch->second.works.push_back(work);
    }
  }
  return work;
}

void Backend::startCoalescing() {
  const std::scoped_lock lock(batches_mutex_);
  batches_[std::this_thread::get_id()];
}

WorkPtr Backend::endCoalescing() {
  std::unique_lock lock(batches_mutex_);
  auto node = batches_.extract(std::this_thread::get_id());
  lock.unlock();
  Batch batch = node ? std::move(node.mapped()) : Batch{};
  if (!batch.errands.empty()) {
    batch.works.push_back(launch(batch.errands));
  }
  return batch.works.size() == 1 ? batch.works[0]
                                 : WorkPtr(c10::make_intrusive<BatchWork>(std::move(batch.works)));
}

}  // namespace crossdock
