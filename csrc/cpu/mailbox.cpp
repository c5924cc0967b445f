#include "cpu/mailbox.h"

#include <algorithm>

namespace crossdock::cpu {
namespace {

constexpr uint64_t kBytesWorthHelpers = 512 * kKiB;
// For each member of the crew, before the other letters have their turn.
constexpr uint64_t kChunksInTurn = 4;

// So that empty messages count too.
uint64_t weight_of(Envelope envelope) { return envelope.bytes + sizeof(Letter); }

}  // namespace

void Mailbox::connect(int peer, std::shared_ptr<Engine> engine) {
  ++connections_;
  Correspondent& other = correspondents_[peer];
  other.context = make_context(engine->station(), {}, {}, 1, Ending::kReport);
  other.out = Way(engine->station(), engine->geometry(), /*sends=*/true);
  other.in = Way(engine->station(), engine->geometry(), /*sends=*/false);
  other.engine = std::move(engine);
}

Engine* Mailbox::engine(int peer) const {
  const auto other = correspondents_.find(peer);
  return other != correspondents_.end() ? other->second.engine.get() : nullptr;
}

Traffic Mailbox::traffic() const {
  Traffic total;
  for (const auto& [peer, other] : correspondents_) {
    total.add(other.engine ? other.engine->traffic() : Traffic{}, /*together=*/true);
  }
  return total;
}

bool Mailbox::is_deserted(const Letter& letter, const std::set<int>& strangers_gone) const {
  const auto left = std::ranges::count_if(correspondents_, [&](const auto& other) {
    return (letter.peer == Letter::kAnyone || letter.peer == other.first) && other.second.engine &&
           other.second.in.obstacle() == Cause::kDeparted;
  });
  if (letter.peer != Letter::kAnyone) {
    return left > 0;
  }
  const auto gone =
      left + std::ranges::count_if(strangers_gone, [&](int peer) { return !is_connected(peer); });
  return gone > 0 && gone + 1 == roster_.size();
}

Error Mailbox::failure_of(const Letter& letter, Cause cause, Envelope found) const {
  const Mail mail{letter.sends ? Mail::Kind::kSend : Mail::Kind::kRecv, false, letter.envelope, found};
  Fault fault{.cause = cause, .peer = letter.peer, .mail = mail};
  fault.timeout_ns = letter.timeout.count();
  // A link knows both hosts.
  if (Engine* link = engine(letter.peer)) {
    fault.peer = 1 - link->monitor().roster().rank;
    return explain(fault, link->monitor().roster());
  }
  return explain(fault, lookout_->with_hosts(roster_));
}

int& Mailbox::wanted_from(int peer) {
  return peer == Letter::kAnyone ? wanted_from_anyone_ : correspondents_[peer].wanted;
}

void Mailbox::post(const LetterPtr& letter) {
  if (letter->sends && letter->peer != roster_.rank) {
    Correspondent& to = correspondents_[letter->peer];
    to.outgoing.push_back(letter);
    if (to.engine) {
      send_next(to);
    }
  } else if (letter->sends) {
    const LetterPtr recv = take_wanted(roster_.rank, letter->envelope);
    const auto held = recv ? nullptr : hold(roster_.rank, letter->envelope);
    std::copy_n(letter->span.data, letter->span.bytes, (recv ? *recv : held->letter).span.data);
    finished_.push_back(letter);
    if (recv) {
      finished_.push_back(recv);
    } else {
      held->whole = true;
    }
  } else {
    const auto [first, end] = held_.equal_range(letter->envelope.tag());
    const auto found = std::find_if(first, end, [&](const auto& held) {
      return letter->peer == Letter::kAnyone || letter->peer == held.second->letter.peer;
    });
    if (found == end) {
      wanted_.emplace(letter->envelope.tag(), letter);
      ++wanted_from(letter->peer);
      return;
    }
    const auto held = held_.extract(found).mapped();
    match(*letter, held->letter.peer, held->letter.envelope);
    held->heir = letter;
    if (held->whole) {
      hand_over(*held);
    }
  }
}

void Mailbox::match(Letter& recv, int peer, Envelope sent) const {
  recv.peer = peer;
  if (sent != recv.envelope) {
    throw failure_of(recv, Cause::kMismatch, sent);
  }
}

LetterPtr Mailbox::take_wanted(int peer, Envelope envelope) {
  const auto [first, end] = wanted_.equal_range(envelope.tag());
  const auto found = std::find_if(first, end, [&](const auto& recv) {
    return recv.second->peer == Letter::kAnyone || recv.second->peer == peer;
  });
  if (found == end) {
    return nullptr;
  }
  LetterPtr recv = wanted_.extract(found).mapped();
  --wanted_from(recv->peer);
  match(*recv, peer, envelope);
  return recv;
}

std::shared_ptr<Mailbox::Held> Mailbox::hold(int peer, Envelope envelope) {
  auto held = std::make_shared<Held>();
  held->bytes =
      std::make_unique_for_overwrite<std::byte[]>(envelope.bytes);  // NOLINT(modernize-avoid-c-arrays)
  held->letter.peer = peer;
  held->letter.envelope = envelope;
  held->letter.span = {held->bytes.get(), envelope.bytes};
  correspondents_[peer].held_bytes += weight_of(envelope);
  held_.emplace(envelope.tag(), held);
  return held;
}

void Mailbox::hand_over(const Held& held) {
  std::copy_n(held.letter.span.data, held.letter.span.bytes, held.heir->span.data);
  correspondents_[held.letter.peer].held_bytes -= weight_of(held.letter.envelope);
  finished_.push_back(held.heir);
}

bool Mailbox::step(bool stalled) {
  bool moved = false;
  for (auto& [peer, other] : correspondents_) {
    if (other.engine) {
      moved |= send_next(other);
      moved |= receive_next(peer, other, stalled);
    }
  }
  return moved;
}

bool Mailbox::move_chunks(Correspondent& other, const Way& way, uint64_t& position, Letter& letter) {
  const uint64_t left = way.chunks(letter.span.bytes) - letter.chunks_moved;
  const uint64_t most =
      letter.span.bytes >= kBytesWorthHelpers ? lesser(left, kChunksInTurn * crew_.members()) : 1;
  uint64_t count = 1;
  for (Envelope unused{}; count < lesser(most, way.depth()) && way.is_ready(position + count, unused);) {
    ++count;
  }
  const bool streaming = !way.sends() && letter.span.bytes >= kStreamingBytes;
  auto take_part = [&](int member) {
    Executor executor(other.context, 0, workspace_, {.streaming = streaming});
    for (uint64_t i = member; i < count; i += crew_.members()) {
      const Piece piece = way.piece(letter.span, letter.chunks_moved + i);
      // On the CPU a stub follows its packets, so they need no wait.
      way.move(executor, position + i, piece, letter.envelope, [](auto take) { return take(); });
      way.answer(executor, position + i, letter.envelope, piece.bytes);
      add_relaxed(other.context.progress->peer_bytes_sent, way.sends() && !way.is_far() ? piece.bytes : 0);
    }
    if (streaming) {
      finish_streaming();
    }
  };
  count > 1 ? crew_.share(take_part) : take_part(0);
  position += count;
  letter.chunks_moved += count;
  return count == left;
}

bool Mailbox::send_next(Correspondent& to) {
  CommandQueue* queue = to.out.commands();
  Envelope unused{};
  const bool sends =
      !to.outgoing.empty() && to.out.is_ready(to.sent, unused) && to.out.obstacle() == Cause::kNone;
  if (sends && move_chunks(to, to.out, to.sent, *to.outgoing.front())) {
    to.leaving.push_back(std::move(to.outgoing.front()));
    to.outgoing.pop_front();
    if (queue != nullptr) {
      to.leaving.back()->last_command = to.context.progress->commands_posted;
      store_word(queue->awaited, to.leaving.back()->last_command);
      to.context.far.doorbell->ring();
    }
  }
  // A send ends once the process could end without losing it.
  const size_t before = finished_.size();
  while (!to.leaving.empty() &&
         (queue == nullptr || load_flag(queue->settled) >= to.leaving.front()->last_command)) {
    finished_.push_back(std::move(to.leaving.front()));
    to.leaving.pop_front();
  }
  return sends || finished_.size() > before;
}

bool Mailbox::receive_next(int peer, Correspondent& from, bool stalled) {
  Envelope envelope{};
  if (!from.in.is_ready(from.received, envelope)) {
    return false;
  }
  if (!from.incoming) {
    from.incoming = take_wanted(peer, envelope);
    // What is wanted may be behind this message, and its sender may wait for us as we wait for it.
    const bool in_the_way =
        from.wanted + wanted_from_anyone_ > 0 || (stalled && from.held_bytes < kMostHeldBytes);
    if (!from.incoming && !in_the_way) {
      return false;
    }
    if (!from.incoming) {
      from.holding = hold(peer, envelope);
      from.incoming = {from.holding, &from.holding->letter};
    }
  }
  if (!move_chunks(from, from.in, from.received, *from.incoming)) {
    return true;
  }
  LetterPtr whole = std::exchange(from.incoming, nullptr);
  if (const auto held = std::exchange(from.holding, nullptr)) {
    held->whole = true;
    if (held->heir) {
      hand_over(*held);
    }
  } else {
    finished_.push_back(std::move(whole));
  }
  return true;
}

}  // namespace crossdock::cpu
