#include "tests/emulator/fiber.h"

#include <cstdlib>
#include <vector>

// Null unless a sanitizer's runtime is loaded.
extern "C" {
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);

// swapcontext makes a system call each time, which is 30 times slower than this.
[[gnu::visibility("hidden")]] void switch_stacks(void** save, void* load);
}

asm(R"(
  .text
switch_stacks:
  .irp r, rbx, rbp, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbp, rbx
  pop %\r
  .endr
  pop %rax
  jmp *%rax
)");

namespace emulator {
namespace {

constexpr int kStackBytes = 96 << 10;
constexpr int kSavedRegisters = 6;
constexpr unsigned kWithoutSync = 1;

struct Place {
  char* stack;
  void* sanitizer_thread;
};

// Fibers take turns in these places, since the sanitizers are slow to make a stack or a thread. ThreadSanitizer then
// sees races between a block and the next five (combine's: two), which covers those that share memory in the tests.
Place next_place() {
  static const size_t count = __tsan_create_fiber ? 1536 : 512;  // At least the threads of the largest block.
  static std::vector<Place> places;
  static size_t turn = 0;
  if (places.size() < count) {
    places.push_back(
        {static_cast<char*>(std::malloc(kStackBytes)), __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr});
  }
  return places[turn++ % count];
}

}  // namespace

Fiber::Fiber(void (*body)()) {
  const Place place = next_place();
  void** top = reinterpret_cast<void**>(place.stack + kStackBytes);
  top[-1] = nullptr;  // The body's return address.
  top[-2] = reinterpret_cast<void*>(body);
  own_ = top - 2 - kSavedRegisters;
  if ((own_thread_ = place.sanitizer_thread)) caller_thread_ = __tsan_get_current_fiber();
}

void Fiber::resume() {
  if (own_thread_) __tsan_switch_to_fiber(own_thread_, kWithoutSync);
  switch_stacks(&caller_, own_);
}

void Fiber::pause() {
  if (own_thread_) __tsan_switch_to_fiber(caller_thread_, kWithoutSync);
  switch_stacks(&own_, caller_);
}

void Fiber::release(void* token) {
  if (__tsan_release) __tsan_release(token);
}

void Fiber::acquire(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

}  // namespace emulator
