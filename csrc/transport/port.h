#pragma once

#include <bitset>
#include <functional>
#include <optional>

#include "core/deadline.h"
#include "core/limits.h"
#include "transport/proxy.h"
#include "transport/wire.h"

namespace crossdock {

// A window's place at the proxy: it turns commands into shipments, and notices into words on boards.
class Port : private Proxy::Client, private Wire::Receiver {
 public:
  struct Memory {
    std::shared_ptr<std::byte> window;  // this rank's, wherever it is; only the wire touches it
    std::shared_ptr<std::byte> boards;  // of all seats
    uint64_t board_bytes;
    int seats;
    std::shared_ptr<CommandQueue> commands;
  };

  // What the proxy has learned about a peer.
  struct News {
    enum class Kind : uint8_t { kLastWords, kLost, kBroken };

    Kind kind;
    int peer;           // for a broken link, negative if it is this rank's own fault
    std::string words;  // as in Wire::Receiver::hear, or as in LinkError
  };

  Port(Memory memory, std::unique_ptr<Wire> wire);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port() override { proxy_->remove(*this); }

  // Makes the links to `gateways`, and copies this window's first word to kProbeOffset in each of theirs.
  // Returns once the same has landed here from each of `wards`. Throws LinkError if that fails, or has
  // not happened when `give_up` says so.
  void connect(const std::vector<int>& gateways, const std::vector<int>& wards,
               const std::function<bool()>& give_up);

  // These wait a bounded time for what they send to leave. Only the first last words are sent.
  void drain();
  void report_failure(const std::string& words);
  void say_goodbye(const std::string& words);

  [[nodiscard]] int news_descriptor() const { return news_bell_.descriptor(); }
  std::vector<News> take_news();

  // Of commands that have been posted.
  uint64_t bytes_sent();

  [[nodiscard]] Doorbell& doorbell() { return proxy_->doorbell(); }
  [[nodiscard]] CommandQueue* commands() const { return memory_.commands.get(); }
  // How many CUDA graphs the proxy must poll for. It outlives the port, because they may.
  [[nodiscard]] const std::shared_ptr<std::atomic<int>>& graphs() const { return graphs_; }

 private:
  [[nodiscard]] int descriptor() const override { return wire_->descriptor(); }
  bool pump(bool woken) noexcept override;
  [[nodiscard]] bool expects_kernel() const override;
  void prepare_to_sleep() noexcept override;

  void deliver(int peer, const Notice& notice) override;
  void hear(int peer, const std::string& words) override { add_news({News::Kind::kLastWords, peer, words}); }
  void lose(int peer) override { add_news({News::Kind::kLost, peer, ""}); }

  bool take_commands();
  void ship(const Command& command);
  [[nodiscard]] Command* next_command() const;
  void add_news(News news);
  // Runs `call` on the wire, and turns what it throws into news.
  template <class Call>
  void guarded(const Call& call) noexcept;
  // Polls `done` between the proxy's rounds.
  bool wait_for(Clock::duration longest, const std::function<bool()>& done);

  Memory memory_;
  std::unique_ptr<Wire> wire_;
  std::shared_ptr<std::atomic<int>> graphs_ = std::make_shared<std::atomic<int>>();
  std::shared_ptr<Proxy> proxy_ = Proxy::shared();

  // Guarded by the proxy.
  uint64_t taken_ = 0;
  uint64_t bytes_sent_ = 0;
  std::bitset<kMaxRanks> probed_by_;
  bool failed_ = false;  // commands are no longer taken
  std::optional<News> first_bad_news_;

  std::mutex news_mutex_;
  std::vector<News> news_;
  Doorbell news_bell_;
};

}  // namespace crossdock
