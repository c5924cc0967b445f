#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "transport/posix.h"

namespace crossdock {

// The process's one T, which lasts as long as anyone holds it.
template <class T>
std::shared_ptr<T> shared_by_process() {
  static std::mutex mutex;
  static std::weak_ptr<T> current;
  static pid_t process = 0;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<T> object = current.lock();
  // A forked child has the object but not its thread.
  if (std::exchange(process, this_process()) != this_process() || !object) {
    current = object = std::make_shared<T>();
  }
  return object;
}

}  // namespace crossdock
