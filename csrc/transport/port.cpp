#include "transport/port.h"

#include "core/atomics.h"

namespace crossdock {
namespace {

using namespace std::chrono_literals;

constexpr int kCommandsPerRound = 256;
// For a peer that has stopped reading.
constexpr Clock::duration kLongestDrain = 10s;
constexpr Clock::duration kLongestFarewell = 500ms;

}  // namespace

Port::Port(Memory memory, std::unique_ptr<Wire> wire) : memory_(std::move(memory)), wire_(std::move(wire)) {
  news_bell_.arm();
  proxy_->add(*this);
}

template <class Call>
void Port::guarded(const Call& call) noexcept {
  try {
    call();
  } catch (const std::exception& error) {
    const auto* link = dynamic_cast<const LinkError*>(&error);
    if (!std::exchange(failed_, true)) {
      add_news({News::Kind::kBroken, link != nullptr ? link->peer : -1, error.what()});
    }
  }
}

Command* Port::next_command() const {
  Command& command = memory_.commands->slots[taken_ % CommandQueue::kSlots];
  return !failed_ && load_flag(command.ready) != 0 ? &command : nullptr;
}

bool Port::pump(bool woken) noexcept {
  bool moved = false;
  guarded([&] {
    moved = take_commands();
    moved |= wire_->progress(*this, woken);
    CommandQueue& queue = *memory_.commands;
    const uint64_t settled = load_word(queue.settled);
    if (settled != taken_ && wire_->settled(/*hurry=*/load_word(queue.awaited) > settled)) {
      store_flag(queue.settled, taken_);
    }
  });
  return moved;
}

// A link that is full holds up the commands behind it, but never for good: its peer's proxy takes
// whatever comes, whether or not its executors have started.
bool Port::take_commands() {
  int count = 0;
  for (; count < kCommandsPerRound; ++count, ++taken_) {
    Command* command = next_command();
    if (command == nullptr || !wire_->ready(command->peer)) {
      break;
    }
    ship(*command);
    store_word(command->ready, 0);
  }
  if (count > 0) {
    store_flag(memory_.commands->taken, taken_);
  }
  return count > 0;
}

void Port::ship(const Command& command) {
  std::array<iovec, Shipment::kMostPieces> pieces;
  size_t count = 0;
  uint32_t bytes = 0;
  std::byte* first = memory_.window.get() + command.from;
  for (const uint32_t pitch : {uint32_t{command.note_bytes}, command.row_bytes}) {
    for (uint32_t left = pitch > 0 ? command.mask : 0; left != 0;) {
      const int begin = std::countr_zero(left);
      const int run = std::countr_one(left >> begin);
      left &= ~0U << (begin + run);
      std::byte* from = first + (begin * pitch);
      if (count == 0 ||
          static_cast<std::byte*>(pieces[count - 1].iov_base) + pieces[count - 1].iov_len != from) {
        pieces[count++] = {from, 0};
      }
      pieces[count - 1].iov_len += run * pitch;
      bytes += run * pitch;
    }
    first += command.rows * pitch;
  }
  wire_->post(command.peer, {command.notice, {pieces.data(), count}, command.to, bytes});
  bytes_sent_ += bytes + sizeof(Notice);
}

void Port::deliver(int peer, const Notice& notice) {
  if (notice.word_count > notice.words.size() || notice.offset % sizeof(uint64_t) != 0 ||
      notice.offset + (notice.word_count * sizeof(uint64_t)) > memory_.board_bytes ||
      notice.last_seat >= memory_.seats) {
    throw LinkError(peer, "carried a notice that does not fit a board");
  }
  if (notice.word_count == 0) {
    probed_by_[peer] = true;
  }
  for (int seat = notice.first_seat; seat <= notice.last_seat; ++seat) {
    auto* words =
        reinterpret_cast<uint64_t*>(memory_.boards.get() + (seat * memory_.board_bytes) + notice.offset);
    for (int i = 0; i < notice.word_count; ++i) {
      store_flag(words[i], notice.words[i]);
    }
  }
}

bool Port::expects_kernel() const {
  CommandQueue& queue = *memory_.commands;
  auto is_running = [&](int track) {
    return load_flag(queue.launched[track]) > load_flag(queue.finished[track]);
  };
  return !failed_ && (*graphs_ > 0 || is_running(0) || is_running(1));
}

void Port::prepare_to_sleep() noexcept {
  guarded([&] { wire_->prepare_to_sleep(); });
}

void Port::add_news(News news) {
  if (!first_bad_news_) {
    first_bad_news_ = news;
  }
  const std::scoped_lock lock(news_mutex_);
  news_.push_back(std::move(news));
  news_bell_.ring();
}

std::vector<Port::News> Port::take_news() {
  const std::scoped_lock lock(news_mutex_);
  news_bell_.arm();
  return std::exchange(news_, {});
}

bool Port::wait_for(Clock::duration longest, const std::function<bool()>& done) {
  const auto deadline = Clock::now() + longest;
  for (Backoff backoff(/*crowded=*/true);; backoff.pause()) {
    bool is_done = false;
    proxy_->interrupt([&] { guarded([&] { is_done = done(); }); });
    if (is_done || Clock::now() > deadline) {
      return is_done;
    }
  }
}

void Port::connect(const std::vector<int>& gateways, const std::vector<int>& wards,
                   const std::function<bool()>& give_up) {
  const iovec probe{memory_.window.get(), sizeof(uint64_t)};
  std::vector<int> waiting = gateways;
  std::vector<int> silent = wards;
  std::optional<News> news;
  auto done = [&] {
    news = first_bad_news_;
    std::erase_if(waiting, [&](int peer) {
      const bool ready = !news && wire_->ready(peer);
      if (ready) {
        wire_->post(peer, {Notice{}, {&probe, 1}, kProbeOffset, sizeof(uint64_t)});
      }
      return ready;
    });
    std::erase_if(silent, [&](int peer) { return probed_by_[peer]; });
    return news || (waiting.empty() && wire_->settled(/*hurry=*/true) && silent.empty());
  };
  while (!wait_for(100ms, done)) {
    if (give_up()) {
      const std::vector<int>& late = waiting.empty() ? silent : waiting;
      throw LinkError((late.empty() ? gateways : late).front(), "was not made in time");
    }
  }
  if (news) {
    throw LinkError(news->peer, news->kind == News::Kind::kBroken ? news->words : "was closed");
  }
}

void Port::report_failure(const std::string& words) {
  wait_for(kLongestFarewell, [&] {
    failed_ = true;
    wire_->say_last_words(words);
    return wire_->flushed();
  });
}

void Port::drain() {
  wait_for(kLongestDrain,
           [&] { return failed_ || (next_command() == nullptr && wire_->settled(/*hurry=*/true)); });
}

void Port::say_goodbye(const std::string& words) {
  drain();
  wait_for(kLongestFarewell, [&] {
    wire_->say_last_words(words);
    return failed_ || wire_->flushed();
  });
}

uint64_t Port::bytes_sent() {
  uint64_t bytes = 0;
  wait_for(kLongestDrain, [&] {
    bytes = bytes_sent_;
    return next_command() == nullptr;
  });
  return bytes;
}

}  // namespace crossdock
