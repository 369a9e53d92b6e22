#include "common/parallel.h"

#include <new>

namespace tllm {
namespace {
constexpr std::align_val_t kCacheLine{64};
}

Scratch::~Scratch() { ::operator delete(data_, kCacheLine); }

void* Scratch::reserve(size_t bytes) {
  if (bytes > capacity_) {
    void* larger = ::operator new(bytes, kCacheLine);
    ::operator delete(data_, kCacheLine);
    data_ = larger;
    capacity_ = bytes;
  }
  return data_;
}

Scratch& task_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

}  // namespace tllm
