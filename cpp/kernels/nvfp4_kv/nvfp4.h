// What the CPU and the CUDA kernels share about NVFP4: the bytes of a tile, and which scales a block may get.
//
// A tile is codes as [block][half][16 words], then E4M3 scales as [block][16 tokens]. Keys have a word for each token,
// and a half is 8 channels. Values have a word for each channel, and a half is 8 tokens. Either way a word's low
// nibbles hold the first four and its high nibbles the next four, so the dimension that a product sums over lies inside
// the words, whatever the vector width.
#pragma once

#include "kernels/nvfp4_kv/layout.h"

namespace tllm {

constexpr int kHalfBytes = 64;
constexpr int kBlockBytes = 2 * kHalfBytes;

TLLM_INLINE E4m3* tile_scales(uint8_t* tile, int dim, int block) {
  return reinterpret_cast<E4m3*>(tile + dim / kBlockChannels * kBlockBytes + block * kTileTokens);
}

// Where in a word code i of its eight begins.
TLLM_INLINE constexpr int code_shift(int i) { return i % 4 * 8 + (i & 4); }

// Every scale of a vector of NaN. Readers widen a scale by one shift, which turns this code into float16's NaN.
constexpr uint8_t kNanScale = 0xFF;

// The scale that maps the block's largest value to 6. As in ModelOpt it is never 0, and 1 for a block of zeros.
TLLM_INLINE E4m3 nearest_scale(float amax, float global) {
  const float wanted = amax / (kE2m1Max * global);
  return from_float<E4m3>(wanted == 0 ? 1 : wanted > 0x1p-9f ? wanted : 0x1p-9f);
}

// A search tries the codes from 4 below the nearest one to 11 above: one for each lane, or thread, of a block.
constexpr int kScaleCandidates = 16;

TLLM_INLINE constexpr E4m3 candidate_scale(int nearest, int index) {
  return {static_cast<uint8_t>(clamp(nearest + index - 4, 1, kE4m3MaxCode))};
}

// Positive floats order as their bits do, so with the index in the last bits the least error names its candidate.
TLLM_INLINE uint32_t rank_candidate(float error, int index) { return (bit_cast<uint32_t>(error) & ~15u) | index; }

}  // namespace tllm
