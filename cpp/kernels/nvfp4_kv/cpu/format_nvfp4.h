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

// The scale that maps the block's largest value to 6. As in ModelOpt it is never 0, and 1 for a block of zeros.
TLLM_INLINE E4m3 nearest_scale(float amax, float global) {
  const float wanted = amax / (kE2m1Max * global);
  return from_float<E4m3>(wanted == 0 ? 1 : wanted > 0x1p-9f ? wanted : 0x1p-9f);
}

// The scale of least squared error, from 2 codes below the nearest one to 6 above.
TLLM_INLINE E4m3 search_scale(const float* x, float amax, float global) {
  if (amax == 0) return {1};  // The reader's weights follow the scales, so zeros must not claim a large one.
  const int nearest = nearest_scale(amax, global).bits;
  E4m3 best{static_cast<uint8_t>(nearest)};
  float least = kInfinity;
  for (int code = greater(nearest - 2, 1); code <= lesser(nearest + 6, kE4m3MaxCode); ++code) {
    const E4m3 scale{static_cast<uint8_t>(code)};
    const float step = to_float(scale) * global;
    Floats squares = splat(0);
    TLLM_UNROLL
    for (int i = 0; i < kBlockChannels; i += kLanes) {
      const Floats magnitude = abs(load(x + i));
      const Floats error = magnitude - round_magnitude(magnitude / splat(step)) * splat(step);
      squares = fma(error, error, squares);
    }
    const float error = sum(squares);
    best.bits = error < least ? scale.bits : best.bits;
    least = error < least ? error : least;
  }
  return best;
}

// Quantizes x block by block, and hands put(block, scale, codes) each result.
template <class Put>
TLLM_INLINE void quantize(float* x, const Quantizer& how, Put put) {
  for (int d = 0; d < how.dim; d += kBlockChannels) {
    const float amax = max_magnitude(x + d, kBlockChannels);
    const E4m3 scale = how.search ? search_scale(x + d, amax, how.scale) : nearest_scale(amax, how.scale);
    const float step = to_float(scale) * how.scale;
    uint8_t codes[kBlockChannels];
    for (int i = 0; i < kBlockChannels; ++i) codes[i] = to_e2m1(x[d + i] / step);
    put(d / kBlockChannels, scale, codes);
    if (how.feedback == nullptr) continue;

    float gain[kBlockChannels];  // Minus the error.
    for (int i = 0; i < kBlockChannels; ++i) gain[i] = kE2m1Doubled[codes[i]] * (step / 2) - x[d + i];
    const int later = d + kBlockChannels;
    for_chunks<4>((how.dim - later) / kLanes, [&](auto width, int vector) TLLM_LAMBDA {
      const int column = later + vector * kLanes;
      outer_products<1, width>(
          kBlockChannels, [&](int, int v) { return load(x + column + v * kLanes); },
          [&](int, int64_t k) { return gain[k]; },
          [&](int64_t k, int v) { return load(how.feedback + (d + k) * how.dim + column + v * kLanes); },
          [&](int, int v, Floats moved) { store(x + column + v * kLanes, moved); });
    });
  }
}

struct Format {
  using Reader = nvfp4::Reader;

  static void write_key(float* x, const Quantizer& how, uint8_t* tile, int token) {
    quantize(x, how, [&](int block, E4m3 scale, const uint8_t* codes) {
      scales(tile, how.dim, block)[token] = scale;
      TLLM_UNROLL
      for (int c = 0; c < kBlockChannels; ++c) set_code(tile + block * kBlockBytes, token, c, codes[c]);
    });
  }

  static void write_value(float* x, const Quantizer& how, uint8_t* tile, int token) {
    quantize(x, how, [&](int block, E4m3 scale, const uint8_t* codes) {
      scales(tile, how.dim, block)[token] = scale;
      for (int c = 0; c < kBlockChannels; ++c) set_code(tile + block * kBlockBytes, c, token, codes[c]);
    });
  }

  static constexpr bool kKeysByChannel = true;

  static void expand_keys(uint8_t* tile, int dim, float scale, float* out) {
    for (int b = 0; b < dim / kBlockChannels; ++b, out += kBlockChannels * kTileTokens) {
      for (int token = 0; token < kTileTokens; token += kLanes) {
        const Floats step = load_positive(scales(tile, dim, b) + token) * splat(scale * kCodeFactor);
        Words quads[4];
        unpack<kValueBias>(tile + b * kBlockBytes, token, quads);
        TLLM_UNROLL
        for (int c = 0; c < kBlockChannels; ++c) store(out + c * kTileTokens + token, code_at(quads, c) * step);
      }
    }
  }

  static void expand_values(uint8_t* tile, int dim, float scale, float* out) {
    for (int b = 0; b < dim / kBlockChannels; ++b, out += kBlockChannels) {
      float steps[kTileTokens];
      widen(scales(tile, dim, b), kTileTokens, steps, scale / 2);
      for (int c = 0; c < kBlockChannels; c += kLanes) {
        Words quads[4];
        unpack<kValueBias>(tile + b * kBlockBytes, c, quads);
        TLLM_UNROLL
        for (int token = 0; token < kTileTokens; ++token) {
          store(out + token * dim + c, code_at(quads, token) * splat(steps[token]));
        }
      }
    }
  }
};

}  // namespace tllm::TLLM_PATH::nvfp4
