// Each collective on one rank, with its result checked.
#pragma once

#include "world.h"

namespace crossdock::test {

using Values = std::vector<int32_t>;
inline constexpr Reduction kSum{DType::kInt32, ReduceOp::kSum};

// Depends on who sends, to whom, where and when.
inline Values message(int from, int to, size_t length, int step) {
  Values values(length);
  for (size_t i = 0; i < length; ++i) {
    values[i] = (from * 1'009) + (to * 10'007) + (static_cast<int>(i) * 31) + step;
  }
  return values;
}

inline Values sum_of_messages(int ranks, int to, size_t length, int step) {
  Values total(length);
  for (int from = 0; from < ranks; ++from) {
    std::ranges::transform(total, message(from, to, length, step), total.begin(), std::plus{});
  }
  return total;
}

inline Span span_of(Values& values) { return {bytes_of(values), values.size() * sizeof(int32_t)}; }

// One buffer per peer.
struct Messages {
  template <class Make>
  Messages(int ranks, Make make) {
    for (int peer = 0; peer < ranks; ++peer) {
      table.push_back(span_of(values.emplace_back(make(peer))));
    }
  }

  [[nodiscard]] Spans spans() const { return {.table = table.data()}; }

  std::list<Values> values;
  std::vector<Span> table;
};

struct Collectives {
  const Member& member;
  int me = member.rank;
  int ranks = member.geometry.ranks();

  void run(Kind kind, const Spans& sent, const Spans& received, Reduction reduction = {}) const {
    const Operation operation{{.kind = kind}, sent, received};
    member.run(operation, choose_algorithm(member.geometry, operation, reduction));
  }

  void all_reduce(size_t length, int step) const {
    Values values = message(me, 0, length, step);
    run(Kind::kAllReduce, {span_of(values)}, {span_of(values)}, kSum);
    expect(values == sum_of_messages(ranks, 0, length, step), "all_reduce's result");
  }

  void broadcast(size_t length, int step) const {
    const int root = step % ranks;
    Values values = message(me, 0, length, step);
    run(Kind::kBroadcast, me == root ? Spans{span_of(values)} : Spans{},
        {.first = span_of(values), .only = root});
    expect(values == message(root, 0, length, step), "broadcast's result");
  }

  void all_gather(size_t length, int step) const {
    Values mine = message(me, 0, length * (me % 3), step);
    const Messages out(ranks, [&](int peer) { return Values(length * (peer % 3)); });
    run(Kind::kAllGather, {span_of(mine)}, out.spans());
    const Messages expected(ranks, [&](int peer) { return message(peer, 0, length * (peer % 3), step); });
    expect(out.values == expected.values, "all_gather's result");
  }

  void reduce_scatter(size_t length, int step) const {
    const Messages in(ranks, [&](int peer) { return message(me, peer, length + peer, step); });
    Values out(length + me);
    run(Kind::kReduceScatter, in.spans(), {span_of(out)}, kSum);
    expect(out == sum_of_messages(ranks, me, length + me, step), "reduce_scatter's result");
  }

  void all_to_all(size_t length, int step) const {
    auto between = [&](int from, int to) {
      return std::array<size_t, 3>{length, 0, 5}[(from + (2 * to) + step) % 3];
    };
    const Messages in(ranks, [&](int peer) { return message(me, peer, between(me, peer), step); });
    const Messages out(ranks, [&](int peer) { return Values(between(peer, me)); });
    run(Kind::kAllToAll, in.spans(), out.spans());
    const Messages expected(ranks, [&](int peer) { return message(peer, me, between(peer, me), step); });
    expect(out.values == expected.values, "all_to_all's result");
  }
};

inline void check_collectives(const Member& member, const std::vector<size_t>& lengths) {
  const Collectives rank{member};
  int step = 0;
  for (const size_t length : lengths) {
    rank.all_reduce(length, ++step);
    rank.broadcast(length, step);
    rank.all_gather(length, step);
    rank.reduce_scatter(length, step);
    rank.all_to_all(length, step);
  }
}

}  // namespace crossdock::test
