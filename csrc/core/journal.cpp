#include "core/journal.h"

#include "core/atomics.h"

namespace crossdock {
namespace {

// Longer than any waiter goes without saying so again.
constexpr uint64_t kFreshNanoseconds = 500'000'000;
constexpr uint64_t kInquestNanoseconds = 3'000'000'000;

}  // namespace

std::string Journal::Entry::describe() const {
  const char* device = on_gpu ? "CUDA " : "CPU ";
  if (mail == Mail::Kind::kNone) {
    return text(number ? text(device, "operation ", *number) : "on NCCL", ", ",
                crossdock::describe(signature));
  }
  return text(device, name(mail), crossdock::describe(envelope),
              mail == Mail::Kind::kSend ? " to " : " from ", peer < 0 ? "anyone" : text("rank ", peer));
}

void Journal::record(const Entry& entry) {
  const std::scoped_lock lock(mutex_);
  entries_[recorded_++ % kLength] = entry;
}

std::vector<Journal::Entry> Journal::recent(size_t count) const {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> entries;
  for (uint64_t i = recorded_ - lesser(recorded_, lesser(count, kLength)); i < recorded_; ++i) {
    entries.push_back(entries_[i % kLength]);
  }
  return entries;
}

void Journal::note(Wait wait) {
  const std::scoped_lock lock(mutex_);
  const uint64_t now = host_nanoseconds();
  if (now > noted_until_ns_ || wait.waited_ns >= noted_.waited_ns) {
    noted_ = std::move(wait);
    noted_until_ns_ = now + kFreshNanoseconds;
  }
}

void Journal::prolong() {
  if (const auto present = wait()) {
    const std::scoped_lock lock(mutex_);
    noted_ = *present;
    noted_until_ns_ = host_nanoseconds() + kInquestNanoseconds;
  }
}

std::shared_ptr<void> Journal::watch(Status& status, const Roster& roster, bool on_gpu) {
  const std::scoped_lock lock(mutex_);
  const auto page = pages_.insert(pages_.end(), {&status.stall, roster.global_ranks, on_gpu});
  return {nullptr, [this, page](void* /*nothing*/) {
            const std::scoped_lock later(mutex_);
            pages_.erase(page);
          }};
}

std::optional<Journal::Wait> Journal::Page::wait() const {
  const uint64_t seen = load_word(stall->seen_ns);
  if (seen == 0 || host_nanoseconds() - seen > kFreshNanoseconds) {
    return std::nullopt;
  }
  const int peer = global_ranks[load_word(stall->peer)];
  const uint64_t waited = load_word(stall->waited_ns);
  if (const auto mail = static_cast<Mail::Kind>(load_word(stall->mail)); mail != Mail::Kind::kNone) {
    return Wait{text("CUDA ", name(mail)), peer, waited};
  }
  Fingerprint words{};
  for (int i = 0; i < kFingerprintWords; ++i) {
    words[i] = load_word(stall->fingerprint[i]);
  }
  const Entry entry{.on_gpu = on_gpu, .number = load_word(stall->sequence), .signature = unpack(words)};
  return Wait{entry.describe(), peer, waited};
}

std::optional<Journal::Wait> Journal::wait() const {
  const std::scoped_lock lock(mutex_);
  std::optional<Wait> longest;
  if (host_nanoseconds() <= noted_until_ns_) {
    longest = noted_;
  }
  for (const Page& page : pages_) {
    if (auto other = page.wait(); other && (!longest || other->waited_ns > longest->waited_ns)) {
      longest = std::move(other);
    }
  }
  return longest;
}

}  // namespace crossdock
