// The 16 vectors that an append block stores, as a format's `write` gets them.
#pragma once

#include "kernels/nvfp4_kv/cuda/basis.h"

namespace tllm::gpu {

constexpr int kAppendThreads = kRows * kBlockChannels;
constexpr int kAppendWarps = kAppendThreads / kWarp;

// Half a warp has a row, and each of its threads one channel of every block.
TLLM_INLINE int own_row() { return thread_index() >> 4; }
TLLM_INLINE int own_channel() { return thread_index() & 15; }

struct alignas(16) Slot {
  uint8_t* tile;  // Null if the row is padding.
  int token;      // Within the tile.
  int unused;
};

struct NewRows {
  HeadRows x;  // Centred and in the stored basis. `write` may change them.
  int slots;   // Shared Slot[16].
  int spare;   // HeadRows::kBytes of shared memory.
  int dim;
  float scale;
  bool are_keys, search;
  const float* feedback;

  TLLM_INLINE Slot slot(int row) const { return load_shared<Slot>(slots + row * sizeof(Slot)); }
};

TLLM_INLINE float largest_in_row(HeadRows x, int dim) {
  float amax = 0;
  for (int d = own_channel(); d < dim; d += kBlockChannels) amax = fmaxf(amax, fabsf(x.get(own_row(), d)));
  return max_lanes<1, kBlockChannels>(amax);
}

// For the cache, where a large finite value must not become infinity.
template <class T>
TLLM_INLINE T saturate(float x) {
  return from_float<T>(x);
}
template <>
TLLM_INLINE Fp16 saturate<Fp16>(float x) {
  return from_float<Fp16>(clamp(x, -kFp16Max, kFp16Max));
}

}  // namespace tllm::gpu
