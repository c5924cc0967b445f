#include "transport/beacon.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <format>

#include "core/printing.h"
#include "transport/per_process.h"
#include "transport/socket.h"
#include "transport/tcp.h"

namespace crossdock {
namespace {

enum Label : uint8_t { kStop, kUnixListener, kTcpListener, kFirstCaller };

// A real caller asks as soon as it has connected, and is done with at once.
constexpr size_t kMostCallers = 64;

using Posts = std::vector<std::shared_ptr<Post>>;

// The last `count` operations of all groups, oldest first.
std::multimap<uint64_t, std::string> recent_operations(const Posts& posts, size_t count) {
  std::multimap<uint64_t, std::string> lines;
  for (const auto& post : posts) {
    for (const Journal::Entry& entry : post->journal.recent(count)) {
      lines.emplace(entry.started_ns, text("group ", post->group, ", ", entry.describe()));
    }
  }
  lines.erase(lines.begin(), std::prev(lines.end(), lesser(std::ssize(lines), static_cast<ssize_t>(count))));
  return lines;
}

void describe_activity(const Posts& posts, Answer& answer) {
  const auto last = recent_operations(posts, 1);
  answer.doing = last.empty() ? "has started no operation" : "last started " + last.begin()->second;
  uint64_t longest = 0;
  for (const auto& post : posts) {
    if (const auto wait = post->journal.wait(); wait && wait->waited_ns > longest) {
      longest = wait->waited_ns;
      answer.doing = text("waiting ", wait->peer < 0 ? "" : text("for rank ", wait->peer, " "), "in group ",
                          post->group, ", ", wait->what);
      answer.awaited.reset();
      for (const auto& any : posts) {
        answer.awaited = answer.awaited ? answer.awaited : any->find(wait->peer);
      }
    }
  }
}

}  // namespace

void Post::learn(const Locator& locator) {
  const std::scoped_lock lock(mutex_);
  locators_[locator.rank] = locator;
}

std::optional<Locator> Post::find(int global_rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = locators_.find(global_rank);
  return found != locators_.end() ? std::optional(found->second) : std::nullopt;
}

std::vector<Locator> Post::directory() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Locator> all(locators_.size());
  std::ranges::transform(locators_, all.begin(), [](const auto& entry) { return entry.second; });
  return all;
}

std::shared_ptr<Beacon> Beacon::shared() { return shared_by_process<Beacon>(); }

Beacon::Beacon()
    : unix_listener_(listen_on(locator_.socket_name())),
      stop_(checked(eventfd(0, EFD_CLOEXEC), "cannot make an eventfd (see ulimit -n)")) {
  poller_.watch(stop_.get(), EPOLLIN, kStop);
  poller_.watch(unix_listener_.get(), EPOLLIN, kUnixListener);
  thread_ = std::thread(&Beacon::serve, this);
}

Beacon::~Beacon() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

uint64_t Beacon::add(std::shared_ptr<Post> post) {
  const std::scoped_lock lock(mutex_);
  posts_[next_post_] = std::move(post);
  return next_post_++;
}

void Beacon::remove(uint64_t number) {
  const std::scoped_lock lock(mutex_);
  of_removed_.add(*posts_.extract(number).mapped());
}

void Beacon::listen_at(const Address& address) {
  const std::scoped_lock lock(mutex_);
  if (!tcp_listener_) {
    tcp_listener_ = listen_for_streams(address);
    locator_.address = Address::of_socket(tcp_listener_.get());
    poller_.watch(tcp_listener_.get(), EPOLLIN, kTcpListener);
  }
}

Locator Beacon::locator() const {
  const std::scoped_lock lock(mutex_);
  return locator_;
}

Posts Beacon::posts() const {
  const std::scoped_lock lock(mutex_);
  Posts all(posts_.size());
  std::ranges::transform(posts_, all.begin(), [](const auto& entry) { return entry.second; });
  return all;
}

void Beacon::History::add(const Post& post) {
  for (const Journal::Entry& entry : post.journal.recent(1)) {
    started_ns = greater(started_ns, entry.started_ns);
  }
  const std::optional<Error> error = post.alarm->error();
  if (error && post.alarm->raised_ns() > failed_ns && std::ranges::count(error->ranks(), post.rank) == 0) {
    failed_ns = post.alarm->raised_ns();
    failure = error;
  }
}

std::optional<Error> Beacon::setback() const {
  const std::scoped_lock lock(mutex_);
  History history = of_removed_;
  for (const auto& [number, post] : posts_) {
    history.add(*post);
  }
  return history.failed_ns > history.started_ns ? history.failure : std::nullopt;
}

Answer Beacon::answer(const Question& question) const {
  const bool is_general = question.post == Locator::kAnyPost;
  Answer answer{.standing = is_general ? Answer::Standing::kMember : Answer::Standing::kLeft,
                .setback = setback()};
  {
    const std::scoped_lock lock(mutex_);
    if (const auto post = posts_.find(question.post); post != posts_.end()) {
      answer.standing = Answer::Standing::kMember;
      answer.failure = post->second->alarm->error();
    }
  }
  const Posts all = posts();
  describe_activity(all, answer);
  for (const auto& [started_ns, line] : recent_operations(all, lesser(question.recent, Journal::kLength))) {
    const double seconds = static_cast<double>(host_nanoseconds() - started_ns) / 1e9;
    answer.recent += std::format("\n    {:.3f} s ago: {}", seconds, line);
  }
  if (question.wants_directory != 0) {
    Post merged("", 0, nullptr);
    std::ranges::for_each(all.rbegin(), all.rend(), [&](const auto& post) {
      std::ranges::for_each(post->directory(), [&](const Locator& locator) { merged.learn(locator); });
    });
    answer.directory = merged.directory();
  }
  return answer;
}

void Beacon::admit(bool over_tcp) {
  std::unique_lock lock(mutex_);
  Descriptor socket = over_tcp ? accept_stream(tcp_listener_) : accept_from(unix_listener_);
  lock.unlock();
  if (socket) {
    const uint64_t label = kFirstCaller + callers_so_far_++;
    poller_.watch(socket.get(), EPOLLIN | EPOLLOUT | EPOLLET, label);
    callers_.emplace(label, Caller{std::move(socket), !over_tcp});
  } else if (errno == EMFILE || errno == ENFILE) {
    checked(-1, "accept");
  }
  if (callers_.size() > kMostCallers) {
    poller_.forget(callers_.extract(callers_.begin()).mapped().socket.get());
  }
}

bool Beacon::attend(Caller& caller) {
  while (caller.heard.size() < sizeof(Question)) {
    std::array<char, sizeof(Question)> piece{};
    const ssize_t bytes = recv(caller.socket.get(), piece.data(), piece.size() - caller.heard.size(), 0);
    if (bytes <= 0) {
      return bytes < 0 && errno == EAGAIN;
    }
    caller.heard.append(piece.data(), bytes);
  }
  if (caller.unsent.empty()) {
    const auto question = parse_bytes<Question>(caller.heard);
    const Locator mine = locator();
    if (!caller.is_same_user && !same(question.knock, mine.knock)) {
      return false;
    }
    caller.unsent = answer(question).print(mine.name);
  }
  while (!caller.unsent.empty()) {
    const ssize_t bytes = send(caller.socket.get(), caller.unsent.data(),
                               lesser(caller.unsent.size(), kAnswerPiece), MSG_NOSIGNAL);
    if (bytes < 0) {
      return errno == EAGAIN;
    }
    caller.unsent.erase(0, bytes);
  }
  return false;
}

void Beacon::serve() {
  pthread_setname_np(pthread_self(), "crossdock-ask");
  for (bool stopped = false; !stopped;) {
    pollfd events{poller_.descriptor(), POLLIN, 0};
    poll(&events, 1, -1);
    poller_.poll([&](uint64_t label, uint32_t /*events*/) {
      try {
        if (label == kStop) {
          stopped = true;
        } else if (label < kFirstCaller) {
          admit(label == kTcpListener);
        } else if (const auto caller = callers_.find(label);
                   caller != callers_.end() && !attend(caller->second)) {
          poller_.forget(callers_.extract(caller).mapped().socket.get());
        }
      } catch (const std::exception&) {
        // Out of descriptors or memory, which may pass.
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    });
  }
}

}  // namespace crossdock
