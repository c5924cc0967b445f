#include "kernels/courier.h"

#include <algorithm>

#include "kernels/memory.h"

namespace crossdock::gpu {

Courier::Courier(Meeting group, Settings settings, int device, cudaStream_t stream)
    : pairing_(std::move(group)), settings_(std::move(settings)), device_(device), stream_(stream) {
  cudaDeviceProp gpu{};
  CROSSDOCK_CUDA_CALL(cudaGetDeviceProperties, &gpu, device);
  // All of them, because a link's thread must not have to while a recv is waiting.
  load_kernels(gpu);
  teams_per_sm_ = load_delivery(gpu);
  const std::vector<Link::Counters> zeros(pairing_.group().roster.size());
  counters_ = allocate_on_gpu<Link::Counters>(zeros.size());
  copy_and_wait(counters_.get(), zeros.data(), std::span(zeros).size_bytes(), stream);
}

Link& Courier::link_to(int peer) {
  const std::scoped_lock lock(mutex_);
  return links_.try_emplace(peer, pairing_, peer, settings_, counters_.get() + peer, device_, stream_)
      .first->second;
}

std::vector<Link*> Courier::links() {
  const std::scoped_lock lock(mutex_);
  std::vector<Link*> all;
  all.reserve(links_.size());
  for (auto& [peer, link] : links_) {
    all.push_back(&link);
  }
  return all;
}

void Courier::launch(std::span<const Letter> letters, std::chrono::nanoseconds timeout, cudaStream_t stream,
                     const Allocate& allocate) {
  const bool captured = capture_of(stream) != 0;
  // Sends first, because peers wait for those.
  std::vector<Letter> by_way(letters.begin(), letters.end());
  std::ranges::stable_sort(by_way, {},
                           [](const Letter& letter) { return std::pair(!letter.sends, letter.peer); });
  for (const Letter& letter : by_way) {
    if (captured && !links_.contains(letter.peer)) {
      throw std::runtime_error(kNeedsWarmUp);
    }
    link_to(letter.peer);
  }

  const Ending ending = settings_.on_error == OnError::kExit ? Ending::kHold : Ending::kPoison;
  Context context = make_context({}, {}, timeout, ++launches_, ending);
  context.far.captured = captured;
  std::vector<Delivery::Leg> legs;
  std::vector<Delivery::Item> items;
  int budget = 1;
  for (const Letter& letter : by_way) {
    const Link::Passage passage = link_to(letter.peer).next(letter.sends, captured);
    if (legs.empty() || legs.back().progress != passage.progress) {
      legs.push_back({passage.way, passage.progress, static_cast<uint32_t>(items.size()), 0, 0});
      if (passage.way.is_far()) {
        alert_proxy(*passage.way.commands(), proxy_->doorbell(), passage.port, letter.sends ? 1 : 0, context,
                    stream);
      }
      budget = greater(budget, passage.sms);
    }
    items.push_back(legs.back().append(letter.span, letter.envelope));
  }

  // Every way may have a kernel waiting at once. Together they keep to the budget, or to a block each.
  const int share = std::clamp<int>(budget * std::ssize(legs) / std::ssize(links_), 1, budget);
  const int teams = legs.size() > 1 ? teams_per_sm_ : greater(teams_per_sm_ / 2, 1);
  launch_delivery(context, legs, items, {share, teams, settings_.bulk_copies}, stream, allocate);
}

}  // namespace crossdock::gpu
