// What threads do together, on top of the instructions that TLLM_PTX_HEADER names.
#pragma once

#ifndef TLLM_PTX_HEADER
#define TLLM_PTX_HEADER "kernels/nvfp4_kv/cuda/ptx.h"
#endif
#include TLLM_PTX_HEADER

namespace tllm::gpu {

constexpr int kWarp = 32;

TLLM_INLINE int lane() { return thread_index() & (kWarp - 1); }
TLLM_INLINE int warp_index() { return thread_index() >> 5; }
// This lane's place in a fragment.
TLLM_INLINE int lane_row() { return lane() >> 2; }
TLLM_INLINE int lane_column() { return lane() & 3; }

template <int kThreads>
TLLM_INLINE void sync() {
  kThreads == kWarp ? sync_warp() : sync_block();
}

// Combines x over the lanes that differ only in the bits from kLow up to, but without, kHigh. All of them get it.
template <int kLow, int kHigh, class T, class Combine>
TLLM_INLINE T reduce_lanes(T x, Combine combine) {
  TLLM_UNROLL
  for (int mask = kLow; mask < kHigh; mask *= 2) {
    x = combine(x, bit_cast<T>(from_lane_xor(bit_cast<uint32_t>(x), mask)));
  }
  return x;
}
template <int kLow, int kHigh, class T>
TLLM_INLINE T sum_lanes(T x) {
  return reduce_lanes<kLow, kHigh>(x, [](T a, T b) { return a + b; });
}
template <int kLow, int kHigh>
TLLM_INLINE float max_lanes(float x) {
  return reduce_lanes<kLow, kHigh>(x, [](float a, float b) { return fmaxf(a, b); });
}

// Gives each lane `count` consecutive slots from `next` on, in lane order. Returns its first, and advances `next`.
TLLM_INLINE int claim_slots(int count, int& next) {
  int through = count;
  TLLM_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const int before = from_lane(through, greater(lane() - step, 0));
    if (lane() >= step) through += before;
  }
  const int first = next + through - count;
  next += from_lane(through, kWarp - 1);
  return first;
}

}  // namespace tllm::gpu
