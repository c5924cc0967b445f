#include "core/alarm.h"

#include "core/deadline.h"

namespace crossdock {

void Alarm::add(Listener& listener) {
  const std::scoped_lock lock(mutex_);
  listeners_.push_back(&listener);
  if (error_) {
    listener.tell_peers(*error_);
    listener.end_waits();
  }
}

void Alarm::remove(Listener& listener) {
  const std::scoped_lock lock(mutex_);
  std::erase(listeners_, &listener);
}

Error Alarm::raise(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!error_) {
    error_ = error;
    raised_ns_ = host_nanoseconds();
    raised_ = true;
    for (Listener* listener : listeners_) {
      listener->tell_peers(error);
    }
    for (Listener* listener : listeners_) {
      listener->end_waits();
    }
  }
  return *error_;
}

}  // namespace crossdock
