#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "transport/doorbell.h"
#include "transport/poller.h"

namespace crossdock {

// The process's one thread for network traffic. It makes no CUDA call, so it runs even while a kernel
// blocks the other threads.
class Proxy {
 public:
  class Client {
   public:
    virtual ~Client() = default;
    [[nodiscard]] virtual int descriptor() const = 0;
    // `woken`: the descriptor is readable. Returns whether anything moved.
    virtual bool pump(bool woken) noexcept = 0;
    // A kernel cannot ring the doorbell, so while one may post commands the proxy polls.
    [[nodiscard]] virtual bool expects_kernel() const = 0;
    virtual void prepare_to_sleep() noexcept = 0;
  };

  // The thread lasts as long as anyone holds this.
  static std::shared_ptr<Proxy> shared();

  Proxy();
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy();

  void add(Client& client);
  void remove(Client& client);

  // Runs `call` between two rounds of the thread, and then wakes it.
  template <class Call>
  auto interrupt(const Call& call) {
    const Interruption interruption(*this);
    return call();
  }

  [[nodiscard]] Doorbell& doorbell() { return doorbell_; }

 private:
  class Interruption {
   public:
    explicit Interruption(Proxy& proxy);
    Interruption(const Interruption&) = delete;
    Interruption& operator=(const Interruption&) = delete;
    ~Interruption();

   private:
    Proxy& proxy_;
  };

  struct Round {
    bool busy = false;
    bool expects_kernel = false;
  };

  void serve();
  Round serve_once(bool before_sleep);

  std::mutex mutex_;
  std::atomic<int> interrupters_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<Client*> clients_;
  Poller poller_;
  Doorbell doorbell_;
  std::thread thread_;
};

}  // namespace crossdock
