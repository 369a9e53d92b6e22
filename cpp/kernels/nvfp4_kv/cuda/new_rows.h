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
  int is_last;    // Of its sequence, so that the rest of the tile is unused.
};

struct NewRows {
  HeadRows x;  // Centred and in the stored basis. `write` may change them.
  int slots;   // Shared Slot[16].
  HeadRows spare;
  int scratch;  // Format::kScratchBytes of shared memory.
  int dim;
  float scale;
  bool are_keys, search;
  const float *feedback, *query_map;

  TLLM_INLINE Slot slot(int row) const { return load_shared<Slot>(slots + row * sizeof(Slot)); }
};

TLLM_INLINE float largest_in_row(HeadRows x, int dim) {
  float amax = 0;
  for (int d = own_channel(); d < dim; d += kBlockChannels) amax = fmaxf(amax, fabsf(x.get(own_row(), d)));
  return max_lanes<1, kBlockChannels>(amax);
}

// Makes this half warp's row all NaN, unless every magnitude in it is under `limit`.
TLLM_INLINE void mark_overflow(HeadRows x, int dim, float limit) {
  int over = 0;
  for (int d = own_channel(); d < dim; d += kBlockChannels) over |= !(fabsf(x.get(own_row(), d)) < limit);
  over = sum_lanes<1, kBlockChannels>(over);
  for (int d = own_channel(); over && d < dim; d += kBlockChannels) x.set(own_row(), d, bit_cast<float>(0x7FC00000u));
  sync_warp();
}

}  // namespace tllm::gpu
