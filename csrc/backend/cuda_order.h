#pragma once

#include <c10/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAStream.h>

namespace crossdock {

using EventPtr = std::shared_ptr<c10::cuda::CUDAEvent>;

// Keeps launches that share a lane in order, whichever streams they are on. `capture` is as capture_of
// gives it: a graph's replay is ordered against other calls by whoever replays it.
class CudaOrder {
 public:
  // Before a launch.
  void follow(c10::cuda::CUDAStream stream, uint64_t capture) {
    const Tail& last = tail(capture);
    if (last.event && last.stream != stream && last.capture == capture) {
      last.event->block(stream);
    }
  }

  // After it. `ended` is an event that marks it already, if there is one.
  const EventPtr& lead(c10::cuda::CUDAStream stream, uint64_t capture, const EventPtr& ended = nullptr) {
    Tail& last = tail(capture);
    last.capture = capture;
    last.stream = stream;
    if (ended) {
      return last.event = ended;
    }
    if (last.event.use_count() != 1) {
      last.event = std::make_shared<c10::cuda::CUDAEvent>();
    }
    last.event->record(stream);
    return last.event;
  }

 private:
  struct Tail {
    uint64_t capture = 0;
    std::optional<c10::cuda::CUDAStream> stream;
    EventPtr event;
  };

  Tail& tail(uint64_t capture) { return capture == 0 ? eager_ : captured_; }

  Tail eager_;
  Tail captured_;
};

// Has `stream` wait for what is on `earlier` now.
inline void order_after(c10::cuda::CUDAStream earlier, c10::cuda::CUDAStream stream) {
  c10::cuda::CUDAEvent event;
  event.record(earlier);
  event.block(stream);
}

}  // namespace crossdock
