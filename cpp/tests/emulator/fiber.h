// A function with a stack of its own, that can pause. It tells ThreadSanitizer that it is a thread.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // `body` must end in a `pause` that is never resumed. At most 256 fibers may live at once.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;

  // Neither orders memory, as far as the sanitizer knows. Only `release` and `acquire` do.
  void resume();
  void pause();

  static void release(void* token);
  static void acquire(void* token);

 private:
  void *own_, *caller_ = nullptr;  // Stack pointers.
  void *own_thread_ = nullptr, *caller_thread_ = nullptr;
};

}  // namespace emulator
