#pragma once

#include <pthread.h>

#include <mutex>

namespace torch_ext {

// One mutex for each Owner, held across fork() so that a child never inherits it locked.
template <class Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace torch_ext
