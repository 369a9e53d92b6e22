// The NVFP4 format: its quantizer, and the members that format_rows.h describes.
#pragma once

#include "kernels/nvfp4_kv/cpu/nvfp4_aims.h"
#include "kernels/nvfp4_kv/cpu/nvfp4_reader.h"

namespace tllm::TLLM_PATH::nvfp4 {

// Rounds to E2M1, by adding a float whose last place is the grid's step there.
TLLM_INLINE Floats round_to_grid(Floats x) {
  x = max(min(x, splat(kE2m1Max)), splat(-kE2m1Max));
  const Floats power = max(and_bits(x, 0x7F800000u), splat(1));
  return fma(power, splat(-0x1.8p22f), fma(power, splat(0x1.8p22f), x));
}

// Every positive code, with the ends repeated so that a search may run past them.
struct ScaleCodes {
  E4m3 at[kE4m3MaxCode + 16] = {};  // at[c] is the first candidate around code c.
  constexpr ScaleCodes() {
    for (int i = 0; i < kE4m3MaxCode + 16; ++i) at[i] = candidate_scale(i, 0);
  }
};

// What a block's search weighs besides its plain squared error.
enum class Search { kAlone, kFeedback, kAimed };

struct BlockToSearch {
  const float* x;
  const float* within;  // The feedback's diagonal block.
  int stride;
  BlockAim aim;
};

struct Tried {
  Floats errors, drift;
};

// Rounds a block with a step in each lane. Row i of `tried` gets what channel i was before rounding, in steps.
template <Search kSearch>
TLLM_INLINE Tried try_steps(const BlockToSearch& block, Floats step, float* tried) {
  constexpr bool kFeedback = kSearch != Search::kAlone, kAimed = kSearch == Search::kAimed;
  const Floats inverse = splat(1) / step;
  Floats gains[kBlockChannels], squares = splat(0), drift = kAimed ? splat(*block.aim.drift) * inverse : splat(0);
  TLLM_UNROLL
  for (int i = 0; i < kBlockChannels; ++i) {
    Floats scaled = splat(block.x[i]) * inverse;
    TLLM_UNROLL
    for (int j = 0; j < (kFeedback ? i : 0); ++j) {
      scaled = fma(gains[j], splat(block.within[j * block.stride + i]), scaled);
    }
    const Floats target = kAimed ? fma(drift, splat(block.aim.shares[i]), scaled) : scaled;
    store(tried + i * kScaleCandidates, target);
    const Floats gain = gains[i] = round_to_grid(target) - scaled;
    if (kAimed) drift = fma(gain, splat(block.aim.query[i]), drift);
    squares = fma(kFeedback ? fma(gain, splat(block.within[i * block.stride + i]), gain) : gain, gain, squares);
  }
  if (kAimed) squares = fma(drift * splat(block.aim.drift_weight), drift, squares);
  return {squares * step * step, drift * step};
}

// The scale of least error among the candidates. `scaled` gets the values to round under it.
template <Search kSearch>
TLLM_INLINE E4m3 search_scale(const BlockToSearch& block, float global, float* scaled) {
  static constexpr ScaleCodes kCodes;
  const float amax = max_magnitude(block.x, kBlockChannels);
  const E4m3* candidates = kCodes.at + nearest_scale(amax, global).bits;
  float steps[kScaleCandidates], errors[kScaleCandidates], drifts[kScaleCandidates];
  float tried[kBlockChannels][kScaleCandidates];
  widen(candidates, kScaleCandidates, steps, global);
  for (int c = 0; c < kScaleCandidates; c += kLanes) {
    const Tried result = try_steps<kSearch>(block, load(steps + c), tried[0] + c);
    store(errors + c, result.errors), store(drifts + c, result.drift);
  }
  uint32_t least = ~0u;
  for (int c = 0; c < kScaleCandidates; ++c) least = lesser(least, rank_candidate(errors[c], c));
  for (int i = 0; i < kBlockChannels; ++i) scaled[i] = tried[i][least & 15];
  if (kSearch == Search::kAimed) *block.aim.drift = drifts[least & 15];
  // The reader's weights follow the scales, so zeros must not claim a large one.
  return amax == 0 ? E4m3{1} : candidates[least & 15];
}

// The scale of the block at channel d of a row. `scaled` gets the values to round, in its steps.
inline E4m3 choose_scale(const Rows& rows, Aims& aims, int row, int d, float* scaled) {
  const float* x = rows.x + row * rows.dim + d;
  if (std::isnan(x[0])) {
    memset(scaled, 0, sizeof(float) * kBlockChannels);
    return {kNanScale};
  }
  if (rows.search) {
    if (rows.feedback == nullptr) return search_scale<Search::kAlone>({x, nullptr, 0, {}}, rows.scale, scaled);
    const float* within = rows.feedback + d * rows.dim + d;
    if (rows.query_map == nullptr)
      return search_scale<Search::kFeedback>({x, within, rows.dim, {}}, rows.scale, scaled);
    return search_scale<Search::kAimed>({x, within, rows.dim, aims.block(row, d)}, rows.scale, scaled);
  }
  const E4m3 scale = nearest_scale(max_magnitude(x, kBlockChannels), rows.scale);
  for (int i = 0; i < kBlockChannels; i += kLanes) store(scaled + i, load(x + i) / splat(to_float(scale) * rows.scale));
  return scale;
}

// Rounds `values` to codes, and replaces them by what that added to each of x.
TLLM_INLINE void round_block(const float* x, float step, float* values, uint8_t* codes) {
  float biased[kBlockChannels];
  TLLM_UNROLL
  for (int i = 0; i < kBlockChannels; i += kLanes) {
    const Floats scaled = load(values + i), rounded = round_to_grid(scaled), m = abs(rounded);
    // The grid's step is 0.5 up to 2, then 1 up to 4, then 2. Adding 2^23 puts the code in the lowest bits.
    const Floats code = min(min(m + m, m + splat(2)), fma(m, splat(0.5f), splat(4)));
    store(biased + i, code + select_less(scaled, splat(0), splat(0x1p23f + 8), splat(0x1p23f)));
    store(values + i, rounded * splat(step) - load(x + i));
  }
  for (int i = 0; i < kBlockChannels; ++i) codes[i] = bit_cast<uint32_t>(biased[i]) & 15;
}

// Quantizes the rows block by block, and hands put(slot, block, scale, codes) each result.
template <class Put>
TLLM_INLINE void quantize(const Rows& rows, Put put) {
  const int dim = rows.dim;
  Aims aims(rows);
  for (int d = 0; d < dim; d += kBlockChannels) {
    // The rows are independent, so going through all of them at each stage hides its latency.
    E4m3 scales[kTileTokens];
    float gain[kTileTokens][kBlockChannels];
    for (int r = 0; r < rows.count; ++r) scales[r] = choose_scale(rows, aims, r, d, gain[r]);
    uint8_t codes[kTileTokens][kBlockChannels];
    for (int r = 0; r < rows.count; ++r) {
      round_block(rows.x + r * dim + d, to_float(scales[r]) * rows.scale, gain[r], codes[r]);
    }
    for (int r = 0; r < rows.count; ++r) put(rows.slots[r], d / kBlockChannels, scales[r], codes[r]);
    if (rows.feedback) {
      const int later = d + kBlockChannels;
      add_product(gain[0], kBlockChannels, rows.count, rows.feedback + d * dim + later, dim - later, dim,
                  rows.x + later);
    }
  }
}

// gather(block, words) leaves each of the token's codes in the lowest bits of a word.
template <class Gather>
TLLM_INLINE void expand_token(Slot slot, int dim, float scale, float* out, Gather gather) {
  for (int b = 0; b < dim / kBlockChannels; ++b, out += kBlockChannels) {
    uint32_t words[kBlockChannels];
    gather(slot.tile + b * kBlockBytes, words);
    const E4m3 block_scale = tile_scales(slot.tile, dim, b)[slot.token];
    const Floats step = splat(block_scale.bits == kNanScale ? kNan : to_float(block_scale) * scale / 2);
    for (int c = 0; c < kBlockChannels; c += kLanes) {
      const Words codes = unpack<kValueBias>(reinterpret_cast<const uint8_t*>(words), c, 0);
      store(out + c, dot_total(dot_values(splat_word(accumulator_word(-kValueBias)), splat_word(1), codes)) * step);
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

  static void expand_key(Slot slot, int dim, float scale, float* out) {
    expand_token(slot, dim, scale, out, [&](const uint8_t* block, uint32_t* codes) {
      for (int half = 0; half < 2; ++half) {
        uint32_t word;
        memcpy(&word, block + half * kHalfBytes + slot.token * 4, sizeof word);
        for (int c = 0; c < 8; ++c) codes[8 * half + c] = word >> code_shift(c);
      }
    });
  }

  static void expand_value(Slot slot, int dim, float scale, float* out) {
    expand_token(slot, dim, scale, out, [&](const uint8_t* block, uint32_t* codes) {
      memcpy(codes, block + slot.token / 8 * kHalfBytes, kHalfBytes);
      for (int c = 0; c < kBlockChannels; ++c) codes[c] >>= code_shift(slot.token % 8);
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
      for (int token = 0; token < kTileTokens; token += kLanes) {
        store(steps + token, load_positive(tile_scales(tile, dim, b) + token) * splat(scale * kCodeFactor));
      }
      for (int c = 0; c < kBlockChannels; c += kLanes) {
        for_each_code(tile + b * kBlockBytes, c,
                      [&](int token, Floats code) { store(out + token * dim + c, code * splat(steps[token])); });
      }
    }
  }
};

}  // namespace tllm::TLLM_PATH::nvfp4
