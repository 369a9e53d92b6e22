// Runs tasks on the host program's thread pool, and gives each thread scratch memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace tllm {

// The signature of torch_parallel_for in torch's stable C interface. Borrowing that function at run time shares torch's
// threads, where a second pool would fight them, and needs neither torch nor OpenMP to build.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* context), void* context);

struct Threads {
  ParallelFor parallel_for;
  int64_t count;
};

// Calls task(i) for each i below `tasks`. Threads take the next free task, so uneven tasks balance.
template <class Task>
void run_tasks(const Threads& threads, int64_t tasks, const Task& task) {
  if (tasks <= 1 || threads.count <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  struct Queue {
    const Task& task;
    int64_t size;
    std::atomic<int64_t> next;
  } queue{task, tasks, {0}};
  const auto drain = [](int64_t, int64_t, void* context) {
    auto& q = *static_cast<Queue*>(context);
    for (int64_t i; (i = q.next.fetch_add(1, std::memory_order_relaxed)) < q.size;) q.task(i);
  };
  if (threads.parallel_for(0, tasks < threads.count ? tasks : threads.count, 1, drain, &queue) != 0) {
    throw std::runtime_error("a kernel thread failed, most likely for lack of memory");
  }
}

// Memory aligned to a cache line that only grows, so that a steady load allocates nothing.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Room for `count` values. It ends the life of what the last call returned.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(reserve(static_cast<size_t>(count) * sizeof(T)));
  }

 private:
  void* reserve(size_t bytes);

  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// The calling thread's scratch, for the length of one task.
Scratch& task_scratch();

}  // namespace tllm
