#include "backend/cuda_mail.h"

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>

#include <set>

#include "backend/cuda_work.h"
#include "backend/tensors.h"
#include "transport/cuda_calls.h"

namespace crossdock {
namespace {

// Streams are never destroyed, because PyTorch's allocator may still refer to one.
struct SpareStreams {
  std::mutex mutex;
  std::multimap<c10::DeviceIndex, c10::cuda::CUDAStream> by_device;
};

SpareStreams& spare_streams() {
  static auto* const instance = new SpareStreams;
  return *instance;
}

c10::cuda::CUDAStream take_stream(c10::DeviceIndex device) {
  auto& [mutex, spare] = spare_streams();
  const std::scoped_lock lock(mutex);
  if (!spare.contains(device)) {
    // Making a stream may wait for every kernel that is running. So make plenty, and PyTorch's too, before
    // any recv is.
    constexpr int kAtOnce = 64;
    c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device);
    for (int i = 0; i < kAtOnce; ++i) {
      cudaStream_t stream = nullptr;
      CROSSDOCK_CUDA_CALL(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, /*priority=*/-1);
      spare.emplace(device, c10::cuda::getStreamFromExternal(stream, device));
    }
  }
  return spare.extract(device).mapped();
}

// A rank's messages to itself, each with its recv.
std::vector<std::pair<const Errand*, const Errand*>> match_own(std::span<const Errand> errands, int rank) {
  std::array<std::vector<const Errand*>, 2> own;
  for (const Errand& errand : errands) {
    if (errand.peer == rank) {
      own[errand.sends ? 0 : 1].push_back(&errand);
    }
  }
  TORCH_CHECK_VALUE(own[0].size() == own[1].size(),
                    "on CUDA, a rank's send to itself needs its recv in the same batch_isend_irecv");
  std::vector<std::pair<const Errand*, const Errand*>> pairs;
  for (size_t i = 0; i < own[0].size(); ++i) {
    TORCH_CHECK_VALUE(own[0][i]->envelope() == own[1][i]->envelope(), "this rank's send",
                      describe(own[0][i]->envelope()), " to itself does not match its recv",
                      describe(own[1][i]->envelope()));
    pairs.emplace_back(own[0][i], own[1][i]);
  }
  return pairs;
}

}  // namespace

CudaMail::OwnStream::OwnStream(c10::DeviceIndex device) : stream(take_stream(device)) {}

CudaMail::OwnStream::~OwnStream() {
  const std::scoped_lock lock(spare_streams().mutex);
  spare_streams().by_device.emplace(stream.device_index(), stream);
}

CudaMail::CudaMail(const Meeting& meeting, const Settings& settings, c10::DeviceIndex device)
    : rank_(meeting.roster.rank),
      alarm_(meeting.alarm),
      set_up_(device),
      courier_(meeting, settings, device, set_up_.stream) {}

WorkPtr CudaMail::post(std::span<const Errand> errands, std::chrono::milliseconds timeout) {
  const auto to_self = match_own(errands, rank_);
  const std::scoped_lock lock(mutex_);
  std::set<Lane*> lanes;
  for (const Errand& errand : errands) {
    lanes.insert(
        &lanes_.try_emplace({errand.peer, errand.sends}, set_up_.stream.device_index()).first->second);
  }
  TORCH_CHECK_VALUE(lanes.size() <= gpu::Courier::kMostWaysInBatch,
                    "a batch on CUDA may send to and receive from ", gpu::Courier::kMostWaysInBatch,
                    " peers in all, not ", lanes.size());

  const auto current = c10::cuda::getCurrentCUDAStream();
  const uint64_t capture = capture_of(current);
  const c10::cuda::CUDAStream stream = (*lanes.begin())->own.stream;
  order_after(current, stream);
  for (Lane* lane : lanes) {
    lane->order.follow(stream, capture);
  }
  const c10::cuda::CUDAStreamGuard guard(stream);
  for (const auto& [send, recv] : to_self) {
    copy_back(recv->tensor, send->tensor.reshape(recv->tensor.sizes()));
  }

  Call call = errands.front().call(timeout);
  call.inputs.clear();
  call.results.clear();
  std::vector<at::Tensor> stand_ins;
  std::vector<gpu::Courier::Letter> letters;
  for (const Errand& errand : errands) {
    call.results.push_back(errand.tensor);
    // A recv's is filled too. That loads the kernel which copies it back, while nothing is yet waiting.
    stand_ins.push_back(errand.peer != rank_ ? dense(errand.tensor) : errand.tensor);
    if (errand.peer != rank_) {
      letters.push_back({errand.sends, errand.peer, errand.envelope(), span_of(stand_ins.back())});
    }
  }
  if (!letters.empty()) {
    at::Tensor table;
    courier_.launch(letters, timeout, stream, [&](size_t bytes) {
      table = at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).device(call.device));
      return span_of(table).data;
    });
  }
  for (size_t i = 0; i < errands.size(); ++i) {
    if (!errands[i].sends) {
      copy_back(errands[i].tensor, stand_ins[i]);
    }
  }

  EventPtr ended;
  for (Lane* lane : lanes) {
    ended = lane->order.lead(stream, capture, ended);
  }
  auto work = c10::make_intrusive<CudaWork>(std::move(call), stream, ended, [mail = weak_from_this()] {
    if (const auto alive = mail.lock()) {
      alive->check();
    }
  });
  // Made later, it would also wait for the messages since, which may be waiting for an answer to this one.
  work->getFuture();
  return work;
}

void CudaMail::check() {
  for (gpu::Link* link : courier_.links()) {
    link->check();
  }
  alarm_->check();
}

void CudaMail::finish() {
  const auto current = c10::cuda::getCurrentCUDAStream();
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [key, lane] : lanes_) {
      lane.order.follow(current, 0);
    }
  }
  current.synchronize();
  for (gpu::Link* link : courier_.links()) {
    link->drain();
  }
  check();
}

Traffic CudaMail::traffic() {
  Traffic total;
  for (gpu::Link* link : courier_.links()) {
    total.add(link->traffic(), /*together=*/true);
  }
  return total;
}

}  // namespace crossdock
