// Dispatch, combine and their backward passes on one rank, with their results checked.
#pragma once

#include <numeric>
#include <set>

#include "world.h"

namespace crossdock::test {

using Floats = std::vector<float>;

struct Problem {
  int experts;
  int top_k;
  int hidden;
  int most_tokens;
  bool one_expert = false;
  bool uniform = false;  // all ranks have the most tokens, and each token distinct experts
  int align = 0;         // above zero: an open plan, with a capacity and a scale for each token
  bool by_rank = false;  // with an `align` of 1: one row for each token and rank

  [[nodiscard]] int tokens(int rank) const {
    if (uniform) {
      return most_tokens;
    }
    return rank % 3 == 1 ? 0 : most_tokens - (rank % 8);
  }

  // With repeats and -1.
  [[nodiscard]] std::vector<int32_t> ids(int rank) const {
    std::minstd_rand random(rank + 1);
    std::vector<int32_t> ids(size_t{1} * tokens(rank) * top_k);
    std::ranges::generate(ids,
                          [&] { return one_expert ? 0 : static_cast<int>(random() % (experts + 1)) - 1; });
    std::vector<int32_t> all(uniform ? experts : 0);
    std::ranges::iota(all, 0);
    for (size_t slot = 0; uniform && slot < ids.size(); slot += top_k) {
      std::ranges::sample(all, &ids[slot], top_k, random);
    }
    return ids;
  }

  // Small whole numbers, so that sums are exact.
  [[nodiscard]] Floats per_token(int rank, int width) const {
    std::minstd_rand random(rank + width);
    Floats values(size_t{1} * tokens(rank) * width);
    std::ranges::generate(values, [&] { return static_cast<float>(random() % 7) - 3; });
    return values;
  }
};

// All four passes on one rank, with experts that change nothing.
class Layer {
 public:
  Layer(const Member& member, const Problem& problem)
      : member_(member),
        me_(member.rank),
        problem_(problem),
        ids_(problem.ids(me_)),
        x_(problem.per_token(me_, problem.hidden)),
        weights_(problem.per_token(me_, problem.top_k)),
        plan_{.placement = {problem.experts, member.geometry.ranks()},
              .top_k = problem.top_k,
              .tokens = problem.tokens(me_)},
        choices_(ids_.size()) {
    plan_.choices = choices_.data();
  }

  void dispatch() { check_rows(spread()); }

  // Both passes.
  void by_rank() {
    spread();
    const Rows expected = expected_rows_by_rank();
    expect(row_ids_ == expected.ids && row_weights_ == expected.weights, "each row's ids and weights");
    expect(rows_ == expected.values && row_scales_ == expected.scales, "a row for each token and rank");
    Floats out(x_.size());
    run(Kind::kCombine,
        combine_job(member_.geometry, {plan_, DType::kFloat32, row_bytes(), bytes_of(rows_), bytes_of(out)}));
    for (size_t token = 0; token < out.size() / problem_.hidden; ++token) {
      std::set<int> ranks;
      for (const int id : std::span(ids_).subspan(token * problem_.top_k, problem_.top_k)) {
        ranks.insert(id >= 0 ? plan_.placement.rank_of(id) : -1);
      }
      ranks.erase(-1);
      for (size_t at = token * problem_.hidden; at < (token + 1) * problem_.hidden; ++at) {
        expect(out[at] == x_[at] * static_cast<float>(ranks.size()), "a token once for each of its ranks");
      }
    }
  }

  // Returns the offsets.
  std::vector<int32_t> spread() {
    const int local = plan_.placement.count(me_);
    Prefixes prefixes = Prefixes::shaped_for(plan_, 3);
    std::vector<uint32_t> before_block(size_t{1} * prefixes.blocks * plan_.keys());
    std::vector<uint32_t> before_owner(size_t{1} * plan_.placement.ranks * (local + 1));
    prefixes.before_block = before_block.data();
    prefixes.before_owner = before_owner.data();
    std::vector<int32_t> offsets(local);
    std::vector<int32_t> counts(local);
    Counting::Arguments route{plan_, prefixes, {ids_.data(), false}, offsets.data(), counts.data()};
    if (problem_.align > 0) {
      spread_with_capacity(route);
      return offsets;
    }
    run(Kind::kRoute, route_job(member_.geometry, route));
    const RouteSummary summary = member_.last_route();
    const auto most_tokens = static_cast<int>(summary.most_tokens);
    make_room(static_cast<int>(summary.rows), most_tokens, most_tokens);
    run(Kind::kDispatch, dispatch_job(member_.geometry, spreading(prefixes)));
    return offsets;
  }

  // A combine of another width, for its traffic alone.
  void sum_zeros(size_t width) {
    Floats rows(plan_.rows * width);
    Floats out(plan_.tokens * width);
    run(Kind::kCombine, combine_job(member_.geometry, {plan_, DType::kFloat32, width * sizeof(float),
                                                       bytes_of(rows), bytes_of(out)}));
  }

  void combine() {
    Floats out(x_.size());
    Floats returned(weights_.size());
    run(Kind::kCombine,
        combine_job(member_.geometry, {plan_, DType::kFloat32, row_bytes(), bytes_of(rows_), bytes_of(out),
                                       row_weights_.data(), true, row_weights_.data(), returned.data()}));
    Floats expected(x_.size());
    for (size_t slot = 0; slot < ids_.size(); ++slot) {
      const float weight = ids_[slot] >= 0 ? weights_[slot] : 0;
      expect(returned[slot] == weight, "a value returns to its slot");
      const size_t first = slot / problem_.top_k * problem_.hidden;
      for (size_t at = first; at < first + problem_.hidden; ++at) {
        expected[at] += weight * x_[at];
      }
    }
    expect(out == expected, "combine's result");
  }

  void scaled_dispatch() {
    Floats scaled(rows_.size());
    Floats dots(size_t{1} * Spreading::dot_pieces(member_.geometry, plan_, row_bytes()) * plan_.rows);
    const Scaling scaling{DType::kFloat32, row_weights_.data(), bytes_of(rows_), row_bytes(), dots.data()};
    run(Kind::kCombineBackward, dispatch_job(member_.geometry,
                                             {.plan = plan_,
                                              .row_bytes = row_bytes(),
                                              .tokens = bytes_of(x_),
                                              .rows = bytes_of(scaled),
                                              .scaling = scaling},
                                             /*scaled=*/true));
    for (size_t row = 0; row < row_weights_.size(); ++row) {
      float difference = 0;
      for (size_t at = row * problem_.hidden; at < (row + 1) * problem_.hidden; ++at) {
        expect(scaled[at] == rows_[at] * row_weights_[row], "a scaled row");
        difference += rows_[at] * rows_[at];
      }
      for (size_t piece = row; piece < dots.size(); piece += plan_.rows) {
        difference -= dots[piece];
      }
      expect(difference == 0, "a dot product");
    }
  }

 private:
  static constexpr float kUnwritten = 99;

  [[nodiscard]] uint64_t row_bytes() const { return problem_.hidden * sizeof(float); }

  void run(Kind kind, const Job& job) const { member_.run({{.kind = kind}, {}, {}}, job); }

  void make_room(int rows, int most_tokens, int visited_tokens) {
    plan_.rows = rows;
    plan_.most_tokens = most_tokens;
    visits_.assign(size_t{1} * visited_tokens * plan_.placement.ranks, {-1, -1});
    entries_.resize(rows);
    slots_.resize(rows);
    plan_.slots = slots_.data();
    plan_.visits = visits_.data();
    plan_.entries = entries_.data();
    rows_.assign(size_t{1} * rows * problem_.hidden, kUnwritten);
    row_ids_.assign(size_t{1} * rows * (problem_.by_rank ? problem_.top_k : 1), 0);
    row_weights_.assign(row_ids_.size(), kUnwritten);
  }

  Spreading::Arguments spreading(const Prefixes& prefixes) {
    return {plan_,     row_bytes(),     bytes_of(x_),        bytes_of(rows_),
            &prefixes, weights_.data(), row_weights_.data(), {row_ids_.data(), false}};
  }

  // With just enough room, and visits for only half of the tokens, so that the others are searched for.
  void spread_with_capacity(Counting::Arguments& route) {
    const int capacity =
        static_cast<int>((problem_.by_rank ? expected_rows_by_rank() : expected_rows()).scales.size());
    first_entries_.resize(plan_.placement.ranks + 1);
    gaps_.resize(plan_.placement.count(me_));
    entry_tokens_.resize(capacity);
    plan_.ledger = {&summary_,
                    first_entries_.data(),
                    gaps_.data(),
                    entry_tokens_.data(),
                    problem_.most_tokens / 2,
                    problem_.align > 1,
                    true,
                    problem_.by_rank};
    route.plan = plan_;
    route.seating = {Divisor(problem_.align), capacity};
    make_room(capacity, Ledger::kLargeBatch, plan_.ledger.visited_tokens);
    Floats scales = problem_.per_token(me_, 1);
    row_scales_.assign(capacity, kUnwritten);
    Spreading::Arguments spread = spreading(route.prefixes);
    spread.scales = {.bytes = sizeof(float),
                     .per_line = sizeof(float),
                     .of_tokens = bytes_of(scales),
                     .of_rows = bytes_of(row_scales_),
                     .all_bytes = capacity * sizeof(float),
                     .row_pitch = sizeof(float),
                     .word_pitch = sizeof(float)};
    run(Kind::kDispatch, routed_job(member_.geometry, spread, &route));
  }

  struct Rows {
    Floats values;
    Floats weights;
    Floats scales;
    std::vector<int32_t> offsets;
    std::vector<int32_t> ids;
  };

  [[nodiscard]] Rows expected_rows() const {
    std::vector<Rows> by_expert(plan_.placement.count(me_));
    for (int owner = 0; owner < plan_.placement.ranks; ++owner) {
      const auto ids = problem_.ids(owner);
      const Floats x = problem_.per_token(owner, problem_.hidden);
      const Floats weights = problem_.per_token(owner, problem_.top_k);
      const Floats scales = problem_.per_token(owner, 1);
      for (size_t slot = 0; slot < ids.size(); ++slot) {
        if (const size_t expert = ids[slot] - plan_.placement.first(me_); expert < by_expert.size()) {
          Rows& rows = by_expert[expert];
          std::copy_n(&x[slot / problem_.top_k * problem_.hidden], problem_.hidden,
                      std::back_inserter(rows.values));
          rows.weights.push_back(weights[slot]);
          rows.scales.push_back(scales[slot / problem_.top_k]);
        }
      }
    }
    Rows all;
    for (const Rows& rows : by_expert) {
      const auto end = all.weights.size() + round_up<size_t>(rows.weights.size(), greater(problem_.align, 1));
      all.values.append_range(rows.values);
      all.weights.append_range(rows.weights);
      all.scales.append_range(rows.scales);
      all.values.resize(end * problem_.hidden);
      all.weights.resize(end);
      all.scales.resize(end);
      all.offsets.push_back(static_cast<int32_t>(end));
    }
    return all;
  }

  // With a few rows to spare.
  [[nodiscard]] Rows expected_rows_by_rank() const {
    Rows all;
    const int first = plan_.placement.first(me_);
    auto is_here = [&](int id) { return id >= first && id < first + plan_.placement.count(me_); };
    for (int owner = 0; owner < plan_.placement.ranks; ++owner) {
      const auto ids = problem_.ids(owner);
      const Floats x = problem_.per_token(owner, problem_.hidden);
      const Floats weights = problem_.per_token(owner, problem_.top_k);
      const Floats scales = problem_.per_token(owner, 1);
      for (size_t token = 0; token < scales.size(); ++token) {
        if (std::ranges::any_of(std::span(ids).subspan(token * problem_.top_k, problem_.top_k), is_here)) {
          all.values.append_range(std::span(x).subspan(token * problem_.hidden, problem_.hidden));
          all.scales.push_back(scales[token]);
          for (size_t slot = token * problem_.top_k; slot < (token + 1) * problem_.top_k; ++slot) {
            all.ids.push_back(is_here(ids[slot]) ? ids[slot] - first : -1);
            all.weights.push_back(is_here(ids[slot]) ? weights[slot] : 0);
          }
        }
      }
    }
    const size_t rows = all.scales.size() + 3;
    all.values.resize(rows * problem_.hidden, kUnwritten);
    all.scales.resize(rows, kUnwritten);
    all.ids.resize(rows * problem_.top_k, -1);
    all.weights.resize(rows * problem_.top_k, 0);
    return all;
  }

  void check_rows(const std::vector<int32_t>& offsets) const {
    const Rows expected = expected_rows();
    expect(offsets == expected.offsets, "the offsets");
    expect(rows_ == expected.values && row_weights_ == expected.weights, "dispatch's rows and weights");
    expect(problem_.align == 0 || row_scales_ == expected.scales, "the rows' scales");
  }

  Member member_;
  int me_;
  Problem problem_;
  std::vector<int32_t> ids_;
  Floats x_;
  Floats weights_;
  Plan plan_;
  std::vector<Choice> choices_;
  std::vector<Visit> visits_;
  std::vector<int32_t> entries_;
  std::vector<uint8_t> slots_;
  Floats rows_;
  std::vector<int32_t> row_ids_;
  Floats row_weights_;
  Floats row_scales_;
  RouteSummary summary_{};
  std::vector<uint32_t> first_entries_;
  std::vector<Gap> gaps_;
  std::vector<int32_t> entry_tokens_;
};

// Routings are made first and replayed later.
inline void check_layers(const Member& member, const std::vector<Problem>& problems) {
  std::list<Layer> layers;
  for (const Problem& problem : problems) {
    layers.emplace_front(member, problem).dispatch();
  }
  for (Layer& layer : layers) {
    layer.combine();
    layer.scaled_dispatch();
  }
}

}  // namespace crossdock::test
