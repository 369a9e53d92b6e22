// The NVFP4 format: its quantizer, and the members that format_rows.h describes.
#pragma once

#include "kernels/nvfp4_kv/cpu/nvfp4_reader.h"

namespace tllm::TLLM_PATH::nvfp4 {

// Rounds magnitudes to E2M1, by adding a float whose last place is the grid's step there.
TLLM_INLINE Floats round_magnitude(Floats x) {
  x = min(x, splat(kE2m1Max));
  const Floats magic = and_bits(max(x, splat(1)), 0x7F800000u) * splat(0x1p22f);
  return (x + magic) - magic;
}

// Every positive code, with the ends repeated so that a search may run past them.
struct ScaleCodes {
  E4m3 at[kE4m3MaxCode + 16] = {};  // at[c] is the first candidate around code c.
  constexpr ScaleCodes() {
    for (int i = 0; i < kE4m3MaxCode + 16; ++i) at[i] = candidate_scale(i, 0);
  }
};

// The scale of least squared error among the candidates.
TLLM_INLINE E4m3 search_scale(const float* x, float amax, float global) {
  static constexpr ScaleCodes kCodes;
  if (amax == 0) return {1};  // The reader's weights follow the scales, so zeros must not claim a large one.
  const E4m3* candidates = kCodes.at + nearest_scale(amax, global).bits;
  float steps[16], inverses[16], errors[12];
  widen(candidates, 16, steps, global);
  for (int i = 0; i < 16; i += kLanes) store(inverses + i, splat(1) / load(steps + i));

  Floats squares[12] = {};
  TLLM_UNROLL
  for (int c = 0; c < kScaleCandidates; ++c) {
    TLLM_UNROLL
    for (int i = 0; i < kBlockChannels; i += kLanes) {
      const Floats scaled = abs(load(x + i)) * splat(inverses[c]), error = scaled - round_magnitude(scaled);
      squares[c] = fma(error, error, squares[c]);
    }
  }
  for (int c = 0; c < 12; c += 4) store_sums(errors + c, squares[c], squares[c + 1], squares[c + 2], squares[c + 3]);
  uint32_t least = ~0u;
  TLLM_UNROLL
  for (int c = 0; c < kScaleCandidates; ++c) {
    least = lesser(least, rank_candidate(errors[c] * steps[c] * steps[c], c));
  }
  return candidates[least & 15];
}

// Rounds a block to codes, and leaves in `gain` what that added to each value.
TLLM_INLINE void round_block(const float* x, float step, uint8_t* codes, float* gain) {
  float biased[kBlockChannels];
  TLLM_UNROLL
  for (int i = 0; i < kBlockChannels; i += kLanes) {
    const Floats zero = splat(0), scaled = load(x + i) / splat(step), m = round_magnitude(abs(scaled));
    // The grid's step is 0.5 up to 2, then 1 up to 4, then 2. Adding 2^23 puts the code in the lowest bits.
    const Floats code = min(min(m + m, m + splat(2)), fma(m, splat(0.5f), splat(4)));
    store(biased + i, code + select_less(scaled, zero, splat(0x1p23f + 8), splat(0x1p23f)));
    store(gain + i, select_less(scaled, zero, zero - m, m) * splat(step) - load(x + i));
  }
  for (int i = 0; i < kBlockChannels; ++i) codes[i] = bit_cast<uint32_t>(biased[i]) & 15;
}

// Quantizes the rows block by block, and hands put(slot, block, scale, codes) each result.
template <class Put>
TLLM_INLINE void quantize(const Rows& rows, Put put) {
  const int dim = rows.dim;
  for (int d = 0; d < dim; d += kBlockChannels) {
    // The rows are independent, so going through all of them at each stage hides its latency.
    E4m3 scales[kTileTokens];
    for (int r = 0; r < rows.count; ++r) {
      const float* x = rows.x + r * dim + d;
      const float amax = max_magnitude(x, kBlockChannels);
      scales[r] = rows.search ? search_scale(x, amax, rows.scale) : nearest_scale(amax, rows.scale);
    }
    float gain[kTileTokens][kBlockChannels];
    uint8_t codes[kTileTokens][kBlockChannels];
    for (int r = 0; r < rows.count; ++r) {
      round_block(rows.x + r * dim + d, to_float(scales[r]) * rows.scale, codes[r], gain[r]);
    }
    for (int r = 0; r < rows.count; ++r) put(rows.slots[r], d / kBlockChannels, scales[r], codes[r]);
    if (rows.feedback) {
      const int later = d + kBlockChannels;
      add_product(gain[0], kBlockChannels, rows.count, rows.feedback + d * dim + later, dim - later, dim,
                  rows.x + later);
    }
  }
}

struct Format {
  using Reader = nvfp4::Reader;

  static void write_keys(const Rows& rows) {
    quantize(rows, [&](Slot slot, int block, E4m3 scale, const uint8_t* codes) {
      tile_scales(slot.tile, rows.dim, block)[slot.token] = scale;
      uint32_t quads[4];
      memcpy(quads, codes, sizeof quads);
      for (int half = 0; half < 2; ++half) {
        const uint32_t word = quads[2 * half] | quads[2 * half + 1] << 4;
        memcpy(slot.tile + block * kBlockBytes + half * kHalfBytes + slot.token * 4, &word, sizeof word);
      }
    });
  }

  static void write_values(const Rows& rows) {
    quantize(rows, [&](Slot slot, int block, E4m3 scale, const uint8_t* codes) {
      tile_scales(slot.tile, rows.dim, block)[slot.token] = scale;
      uint8_t* half = slot.tile + block * kBlockBytes + slot.token / 8 * kHalfBytes;
      const int shift = code_shift(slot.token % 8);
      uint32_t words[kBlockChannels];
      memcpy(words, half, sizeof words);
      for (int c = 0; c < kBlockChannels; ++c) words[c] = (words[c] & ~(15u << shift)) | uint32_t{codes[c]} << shift;
      memcpy(half, words, sizeof words);
    });
  }

  static constexpr bool kKeysByChannel = true;

  static void expand_keys(uint8_t* tile, int dim, float scale, float* out) {
    for (int b = 0; b < dim / kBlockChannels; ++b, out += kBlockChannels * kTileTokens) {
      for (int token = 0; token < kTileTokens; token += kLanes) {
        const Floats step = load_positive(tile_scales(tile, dim, b) + token) * splat(scale * kCodeFactor);
        for_each_code(tile + b * kBlockBytes, token,
                      [&](int c, Floats code) { store(out + c * kTileTokens + token, code * step); });
      }
    }
  }

  static void expand_values(uint8_t* tile, int dim, float scale, float* out) {
    for (int b = 0; b < dim / kBlockChannels; ++b, out += kBlockChannels) {
      float steps[kTileTokens];
      widen(tile_scales(tile, dim, b), kTileTokens, steps, scale / 2);
      for (int c = 0; c < kBlockChannels; c += kLanes) {
        for_each_code(tile + b * kBlockBytes, c,
                      [&](int token, Floats code) { store(out + token * dim + c, code * splat(steps[token])); });
      }
    }
  }
};

}  // namespace tllm::TLLM_PATH::nvfp4
