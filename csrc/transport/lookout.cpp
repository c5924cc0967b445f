#include "transport/lookout.h"

#include <algorithm>

#include "core/printing.h"
#include "transport/survey.h"

namespace crossdock {
namespace {

constexpr Clock::duration kPatienceWithLiving = std::chrono::milliseconds(100);
// Long enough for a busy machine to wake a thread.
constexpr Clock::duration kPatienceWithSuspects = std::chrono::milliseconds(500);
constexpr size_t kLinesInError = 12;

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

Lookout::Lookout(Place place, Roster roster, std::shared_ptr<Alarm> alarm, const Settings& settings,
                 std::shared_ptr<Lookout> world, std::shared_ptr<Beacon> beacon)
    : place_(std::move(place)),
      roster_(std::move(roster)),
      post_(std::make_shared<Post>(roster_.group, roster_.global_ranks[roster_.rank], std::move(alarm))),
      world_(std::move(world)),
      host_(settings.host_id.empty() ? host_name() : settings.host_id),
      number_(beacon->add(post_)),
      beacon_(std::move(beacon)) {}

std::shared_ptr<Beacon> Lookout::beacon() const {
  const std::scoped_lock lock(mutex_);
  return beacon_;
}

void Lookout::publish(const BoundedStore& store, const Address& address) {
  if (const auto mine = beacon(); mine && address.family() != AF_UNSPEC) {
    mine->listen_at(address);
  }
  const Locator now = locator();
  const std::optional<Locator> before = post_->find(post_->rank);
  learn(now);
  if (!before || before->address.family() != now.address.family()) {
    store.set(text(place_.key, "/locator/", post_->rank), print_bytes(now));
  }
}

void Lookout::retire() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Beacon> last = std::exchange(beacon_, nullptr);
  lock.unlock();
  if (last) {
    last->remove(number_);
  }
}

Locator Lookout::locator() const {
  const auto mine = beacon();
  Locator locator = mine ? mine->locator() : Locator{};
  locator.post = number_;
  locator.rank = post_->rank;
  host_.copy(locator.host.data(), locator.host.size());
  return locator;
}

std::optional<Locator> Lookout::locate(const BoundedStore& store, int rank, bool widely) {
  auto look_up = [&](Lookout& group, const std::optional<BoundedStore>& its_store) {
    std::optional<Locator> known = group.post_->find(rank);
    const bool will_do = known && (known->address.family() != AF_UNSPEC || known->machine == this_machine());
    if (!will_do && its_store) {
      if (const auto printed = its_store->find(text(group.place_.key, "/locator/", rank))) {
        known = parse_bytes<Locator>(*printed);
        group.learn(*known);
      }
    }
    return known;
  };
  const std::optional<Locator> own = look_up(*this, store);
  if (own || !world_) {
    return own;
  }
  // A rank that has yet to make this group is in the default one.
  return look_up(*world_, widely ? std::optional(store.on(world_->place_.store)) : std::nullopt);
}

std::vector<int> Lookout::find_deserters(const BoundedStore& store, const std::vector<int>& ranks,
                                         bool widely) {
  std::vector<Locator> locators;
  std::vector<bool> has_joined;
  for (const int rank : ranks) {
    if (const auto found = locate(store, rank, widely)) {
      locators.push_back(*found);
      has_joined.push_back(post_->find(rank).has_value());
    }
  }
  const std::vector<Answer> answers = ask(locators, {kPatienceWithLiving});
  std::vector<int> deserters;
  for (size_t i = 0; i < answers.size(); ++i) {
    const Answer& answer = answers[i];
    if (answer.failure && has_joined[i]) {
      post_->alarm->raise(*answer.failure);
    } else if (answer.standing == Answer::Standing::kGone || answer.standing == Answer::Standing::kLeft) {
      deserters.push_back(locators[i].rank);
      if (answer.setback) {
        note_farewell(locators[i].rank, *answer.setback);
      }
    }
  }
  return deserters;
}

void Lookout::note_farewell(int rank, const Error& setback) {
  const std::scoped_lock lock(mutex_);
  farewells_.emplace(rank, setback);
}

std::optional<Error> Lookout::setback() const {
  const auto mine = beacon();
  return mine ? mine->setback() : std::nullopt;
}

void Lookout::fail_everywhere(const Error& cause) const {
  if (const auto mine = beacon()) {
    for (const auto& post : mine->posts()) {
      post->alarm->raise(
          caused_by(Error(text("crossdock group ", post->group, ": rank ", post->rank, " ended")), cause));
    }
  }
}

Error Lookout::diagnose(const Error& error) {
  if (error.doubt() == Doubt::kDeparted) {
    const std::scoped_lock lock(mutex_);
    for (const int rank : error.ranks()) {
      if (const auto farewell = farewells_.find(rank); farewell != farewells_.end()) {
        return caused_by(error, farewell->second);
      }
    }
  }
  journal().prolong();
  std::vector<Locator> locators = post_->directory();
  for (const int rank : roster_.global_ranks) {
    if (const auto stand_in = world_ && !post_->find(rank) ? world_->post_->find(rank) : std::nullopt) {
      locators.emplace_back(*stand_in).post = Locator::kAnyPost;
    }
  }
  std::ranges::stable_partition(
      locators, [&](const Locator& locator) { return std::ranges::count(error.ranks(), locator.rank) > 0; });
  const Survey survey(
      locators, {.patience = kPatienceWithSuspects, .called_off = [&] { return post_->alarm->is_raised(); }});
  if (const auto& first = survey.failure()) {
    return *first;
  }
  const bool timed_out = error.doubt() == Doubt::kLate || error.doubt() == Doubt::kStalled;
  const std::vector<int> culprits = timed_out ? survey.culprits(error) : error.ranks();
  const bool agrees = std::ranges::is_permutation(culprits, error.ranks());
  return Error(text(error.what(), agrees ? "" : "; the cause is " + survey.describe(culprits),
                    survey.view(culprits, kLinesInError)),
               culprits);
}

std::string Lookout::view(const BoundedStore& store, uint32_t recent) {
  std::vector<Locator> locators;
  std::string unknown;
  for (const int rank : roster_.global_ranks) {
    if (const auto found = locate(store, rank, /*widely=*/true)) {
      locators.push_back(*found);
    } else {
      unknown += text("\n  rank ", rank, ": has not made the group");
    }
  }
  return (Survey(locators, {kPatienceWithSuspects, recent}).view() + unknown).substr(1);
}

Roster Lookout::with_hosts(Roster roster) const {
  if (roster.hosts.empty()) {
    for (const int rank : roster.global_ranks) {
      std::optional<Locator> known = post_->find(rank);
      known = known || !world_ ? known : world_->post_->find(rank);
      roster.hosts.push_back(known ? known->host_name() : "");
    }
  }
  return roster;
}

}  // namespace crossdock
