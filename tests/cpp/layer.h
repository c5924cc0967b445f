// Dispatch, combine and their backward passes on one rank, with their results checked.
#pragma once

#include <numeric>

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
    std::iota(all.begin(), all.end(), 0);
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
    run(Kind::kRoute,
        route_job(member_.geometry, {plan_, prefixes, ids_.data(), false, offsets.data(), counts.data()}));

    const RouteSummary summary = member_.last_route();
    plan_.rows = static_cast<int>(summary.rows);
    plan_.most_tokens = static_cast<int>(summary.most_tokens);
    visits_.assign(size_t{1} * plan_.most_tokens * plan_.placement.ranks, {-1, -1});
    entries_.resize(plan_.rows);
    slots_.resize(plan_.rows);
    plan_.slots = slots_.data();
    plan_.visits = visits_.data();
    plan_.entries = entries_.data();
    rows_.resize(size_t{1} * plan_.rows * problem_.hidden);
    row_weights_.resize(plan_.rows);
    run(Kind::kDispatch, dispatch_job(member_.geometry, {plan_, row_bytes(), bytes_of(x_), bytes_of(rows_),
                                                         &prefixes, weights_.data(), row_weights_.data()}));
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
  [[nodiscard]] uint64_t row_bytes() const { return problem_.hidden * sizeof(float); }

  void run(Kind kind, const Job& job) const { member_.run({{.kind = kind}, {}, {}}, job); }

  void check_rows(const std::vector<int32_t>& offsets) const {
    std::vector<Floats> rows(offsets.size());
    std::vector<Floats> weights(offsets.size());
    for (int owner = 0; owner < plan_.placement.ranks; ++owner) {
      const auto ids = problem_.ids(owner);
      const Floats x = problem_.per_token(owner, problem_.hidden);
      const Floats slot_weights = problem_.per_token(owner, problem_.top_k);
      for (size_t slot = 0; slot < ids.size(); ++slot) {
        if (const size_t expert = ids[slot] - plan_.placement.first(me_); expert < offsets.size()) {
          std::copy_n(&x[slot / problem_.top_k * problem_.hidden], problem_.hidden,
                      std::back_inserter(rows[expert]));
          weights[expert].push_back(slot_weights[slot]);
        }
      }
    }
    Floats all_rows;
    Floats all_weights;
    for (size_t expert = 0; expert < offsets.size(); ++expert) {
      std::ranges::copy(rows[expert], std::back_inserter(all_rows));
      std::ranges::copy(weights[expert], std::back_inserter(all_weights));
      expect(offsets[expert] == std::ssize(all_weights), "an offset");
    }
    expect(rows_ == all_rows && row_weights_ == all_weights, "dispatch's rows and weights");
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
  Floats row_weights_;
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
