// Rounded inputs times integer or E2M1 weights, in 8-bit dot products. A panel of codes is unpacked to bytes once for
// all tokens.
#pragma once

#include "common/products.h"
#include "kernels/gemm/rounded_inputs.h"

namespace tllm::TLLM_PATH {

constexpr int kPanelBytes = 16384;  // With the inputs, it stays in the L1 cache.

// The weights that meet one block of inputs.
template <int kColumns>
struct alignas(kCacheLine) PanelBlock {
  uint32_t codes[kColumns / 4][kTileRows];
  float scales[kTileRows], offsets[kTileRows];
};

// Products of whole bytes would overflow a 16-bit accumulator. There a code is split into two, as low + 16 * high with
// both from -8 to 8, and each has a panel.
template <class Reader>
constexpr int kPanels = Reader::kBits == 8 && !kWideAccumulator ? 2 : 1;
template <int kColumns, class Reader>
constexpr int kPanelBlocks = kPanelBytes / (kColumns * kTileRows * kPanels<Reader>);

// codes: a step's even columns, and then its odd ones.
TLLM_INLINE void unpack_nibbles(const int8_t* table, const uint8_t* from, uint32_t (*codes)[kTileRows]) {
  TLLM_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    const Words packed = load_words(from + v * sizeof(Words));
    store_words(codes[0] + v * kLanes, lookup_nibbles<0>(table, packed));
    store_words(codes[1] + v * kLanes, lookup_nibbles<4>(table, packed));
  }
}

// `high` is for a 16-bit accumulator alone.
TLLM_INLINE void unpack_bytes(const uint8_t* __restrict from, uint32_t* __restrict low, uint32_t* __restrict high) {
  constexpr uint32_t kEach = 0x01010101;
  uint32_t words[kTileRows];
  TLLM_UNROLL
  for (int row = 0; row < kTileRows; row += kLanes)
    store_words(words + row, interleave_bytes(from + row, 2 * kTileRows));
  for (int row = 0; row < kTileRows; ++row) {
    const uint32_t biased = words[row] ^ (kSignedCodes ? 0 : 128 * kEach);
    if constexpr (kWideAccumulator) {
      low[row] = biased;
    } else {
      low[row] = ((biased ^ 8 * kEach) & 15 * kEach) + (kCodeBias - 8) * kEach;
      high[row] = (biased >> 4 & 15 * kEach) + (biased >> 3 & kEach) + (kCodeBias - 8) * kEach;
    }
  }
}

template <int kColumns, class Reader>
TLLM_INLINE void unpack_panel(const WeightTile<Reader>& tile, const int8_t* table, int64_t column, int blocks,
                              PanelBlock<kColumns>* panel) {
  const float unit = tile.reader.unit * (Reader::kBits == 8 ? 1 : kNibbleFactor);
  Floats scale[kTileVectors] = {}, offset[kTileVectors] = {};
  int64_t group = column / tile.p.group_size;
  for (int64_t group_end = column; blocks > 0; --blocks, ++panel, column += kColumns) {
    PanelBlock<kColumns>* second = panel + (kPanels<Reader> - 1) * kPanelBlocks<kColumns, Reader>;
    if (column == group_end) {
      tile.scales(group, scale, unit);
      if (tile.has_offsets()) tile.offsets(group, scale, unit, offset);
      group_end = ++group * tile.p.group_size;
    }
    TLLM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      store(panel->scales + v * kLanes, scale[v]), store(panel->offsets + v * kLanes, offset[v]);
      if constexpr (kPanels<Reader> == 2) store(second->scales + v * kLanes, scale[v] * splat(16));
    }
    for (int i = 0; i < kColumns / 4; i += 2) {
      const auto step = tile.step(column + 4 * i);
      if constexpr (Reader::kBits == 8) {
        for (int odd = 0; odd < 2; ++odd) {
          unpack_bytes(step + odd * kTileRows, panel->codes[i + odd], second->codes[i + odd]);
        }
      } else if constexpr (Reader::kBits == 4) {
        unpack_nibbles(table, step, panel->codes + i);
      } else {
        uint32_t high[2][kTileRows];
        unpack_nibbles(table, step.low, panel->codes + i);
        unpack_nibbles(tile.reader.high.bits[step.sharer], step.high, high);
        for (int odd = 0; odd < 2; ++odd) {
          for (int row = 0; row < kTileRows; ++row) panel->codes[i + odd][row] += high[odd][row] << 4;
        }
      }
    }
  }
}

// Each token's block of inputs, `stride` apart, times the block's two vectors of codes from `row`.
template <int kTokens, int kColumns>
TLLM_INLINE void dot_block(const RoundedInputs<kColumns>* x, int64_t stride, const PanelBlock<kColumns>& block, int row,
                           Words (*dots)[2]) {
#ifdef TLLM_DOT_PAIRS
  if constexpr (kTokens % 2 == 0) {
    PairDots pairs[kTokens / 2][2];
    TLLM_UNROLL
    for (int t = 0; t < kTokens; t += 2) {
      pairs[t / 2][0] = pairs[t / 2][1] = pair_dots(x[t * stride].start, x[(t + 1) * stride].start);
    }
    TLLM_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      const int word = i / 2 * 2, v = i % 2, at = row + v * kLanes;
      const PairCodes codes = pair_codes(load_words(block.codes[word] + at), load_words(block.codes[word + 1] + at));
      TLLM_UNROLL
      for (int t = 0; t < kTokens; t += 2) {
        pairs[t / 2][v] =
            dot_pairs(pairs[t / 2][v], codes, x[t * stride].bytes + word, x[(t + 1) * stride].bytes + word);
      }
    }
    TLLM_UNROLL
    for (int i = 0; i < 2 * kTokens; ++i) dots[i / 2][i % 2] = dots_of(pairs[i / 4][i % 2], i / 2 % 2);
    return;
  }
#endif
  TLLM_UNROLL
  for (int t = 0; t < kTokens; ++t) dots[t][0] = dots[t][1] = splat_word(x[t * stride].start);
  TLLM_UNROLL
  for (int i = 0; i < kColumns / 4; ++i) {
    const Words codes[2] = {load_words(block.codes[i] + row), load_words(block.codes[i] + row + kLanes)};
    TLLM_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const Words inputs = splat_word(x[t * stride].bytes[i]);
      dots[t][0] = dot_keys(dots[t][0], codes[0], inputs), dots[t][1] = dot_keys(dots[t][1], codes[1], inputs);
    }
  }
}

// sums [kTokens, kTileRows] += the tokens' inputs times the panel's two vectors from `row`.
template <int kTokens, int kColumns>
void add_blocks(const RoundedInputs<kColumns>* x, int64_t stride, const PanelBlock<kColumns>* panel, int blocks,
                int row, float* sums) {
  Floats total[kTokens][2];
  TLLM_UNROLL
  for (int i = 0; i < 2 * kTokens; ++i) total[i / 2][i % 2] = load(sums + i / 2 * kTileRows + row + i % 2 * kLanes);
  for (const auto* end = panel + blocks; panel < end; ++panel, ++x) {
    Words dots[kTokens][2];
    dot_block<kTokens>(x, stride, *panel, row, dots);
    TLLM_UNROLL
    for (int i = 0; i < 2 * kTokens; ++i) {
      const Floats scale = load(panel->scales + row + i % 2 * kLanes) * splat(x[i / 2 * stride].step);
      total[i / 2][i % 2] = fma(dot_total(dots[i / 2][i % 2]), scale, total[i / 2][i % 2]);
    }
  }
  TLLM_UNROLL
  for (int i = 0; i < 2 * kTokens; ++i) store(sums + i / 2 * kTileRows + row + i % 2 * kLanes, total[i / 2][i % 2]);
}

template <int kColumns>
void add_panel(const RoundedInputs<kColumns>* x, int64_t stride, int tokens, const PanelBlock<kColumns>* panel,
               int blocks, bool has_offsets, float* sums) {
  const auto add = [=](auto height, int token) {
    for (int row = 0; row < kTileRows; row += 2 * kLanes) {
      add_blocks<height>(x + token * stride, stride, panel, blocks, row, sums + token * kTileRows);
    }
  };
  // One or two tokens left over would have too few sums to hide the dot products' latency.
  kLanes == 8 || tokens == 7 || tokens == 8 ? for_chunks<4>(tokens, add) : for_chunks<kLanes == 8 ? 4 : 6>(tokens, add);
  for (int token = 0; has_offsets && token < tokens; ++token) {
    TLLM_UNROLL
    for (int row = 0; row < kTileRows; row += kLanes) {
      Floats total = load(sums + token * kTileRows + row);
      for (int i = 0; i < blocks; ++i)
        total = fma(load(panel[i].offsets + row), splat(x[token * stride + i].sum), total);
      store(sums + token * kTileRows + row, total);
    }
  }
}

// Tokens whose dot products all fit in registers have no use for a panel, so nibbles go straight into those.
constexpr int kDirectTokens = kLanes == 16 ? 8 : 1;

// For up to kTokens tokens. One that is lacking repeats the last.
template <int kTokens, int kColumns>
void multiply_nibbles(const WeightTile<NibbleReader>& tile, const int8_t* table, const RoundedInputs<kColumns>* inputs,
                      int tokens, float* __restrict sums) {
  constexpr int kSums = kTokens * kTileVectors;
  const int64_t columns = tile.p.in_features;
  const float unit = tile.reader.unit * kNibbleFactor;
  const RoundedInputs<kColumns>* x[kTokens];
  for (int t = 0; t < kTokens; ++t) x[t] = inputs + lesser(t, tokens - 1) * (columns / kColumns);
  memset(sums, 0, sizeof(float) * kTokens * kTileRows);
  for (int64_t group = 0, k = 0, block = 0; k < columns; ++group) {
    Floats scale[kTileVectors], offset[kTileVectors];
    tile.scales(group, scale, unit);
    if (tile.has_offsets()) tile.offsets(group, scale, unit, offset);
    for (const int64_t end = lesser(k + tile.p.group_size, columns); k < end; k += kColumns, ++block) {
      Words dots[kSums];
      TLLM_UNROLL
      for (int n = 0; n < kSums; ++n) dots[n] = splat_word(x[n / kTileVectors][block].start);
      TLLM_UNROLL
      for (int i = 0; i < kColumns / 4; ++i) {
        const uint8_t* step = i % 2 ? NibbleReader::step(tile.codes, k + 4 * (i - 1)) : tile.step(k + 4 * i);
        Words codes[kTileVectors];
        TLLM_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const Words packed = load_words(step + v * sizeof(Words));
          codes[v] = i % 2 ? lookup_nibbles<4>(table, packed) : lookup_nibbles<0>(table, packed);
        }
        TLLM_UNROLL
        for (int n = 0; n < kSums; ++n) {
          dots[n] = dot_keys(dots[n], codes[n % kTileVectors], splat_word(x[n / kTileVectors][block].bytes[i]));
        }
      }
      TLLM_UNROLL
      for (int n = 0; n < kSums; ++n) {
        const Floats factor = scale[n % kTileVectors] * splat(x[n / kTileVectors][block].step);
        store(sums + n * kLanes, fma(dot_total(dots[n]), factor, load(sums + n * kLanes)));
      }
      for (int n = 0; tile.has_offsets() && n < kSums; ++n) {
        const Floats inputs_sum = splat(x[n / kTileVectors][block].sum);
        store(sums + n * kLanes, fma(offset[n % kTileVectors], inputs_sum, load(sums + n * kLanes)));
      }
    }
  }
}

template <int kColumns, class Reader>
void multiply_rounded(const WeightTile<Reader>& tile, const RoundedInputs<kColumns>* x, int tokens, float* sums) {
  constexpr int kBlocks = kPanelBlocks<kColumns, Reader>;
  PanelBlock<kColumns> panel[kPanels<Reader> * kBlocks];
  int8_t table[16] = {};
  for (int i = 0; i < 16; ++i) {
    if constexpr (Reader::kBits == 4) {
      table[i] = static_cast<int8_t>(tile.reader.values[i] + kCodeBias);
    } else if constexpr (Reader::kBits < 8) {
      table[i] = static_cast<int8_t>(i + tile.reader.high.values[0][0] + code_bias(tile.p.element));
    }
  }
  if constexpr (Reader::kBits == 4) {
    if (tokens == 1) return multiply_nibbles<1>(tile, table, x, tokens, sums);
    if (tokens <= kDirectTokens / 2) return multiply_nibbles<(kDirectTokens + 1) / 2>(tile, table, x, tokens, sums);
    if (tokens <= kDirectTokens) return multiply_nibbles<kDirectTokens>(tile, table, x, tokens, sums);
  }
  const int64_t stride = tile.p.in_features / kColumns;
  memset(sums, 0, sizeof(float) * tokens * kTileRows);
  // Unpacking prefetches. With few tokens it must do so in short bursts, for memory to be busy during the products.
  const int most = tokens > 16 ? kBlocks : greater(1, 512 / Reader::kBits / kColumns);
  for (int64_t block = 0; block < stride; block += most) {
    const int blocks = static_cast<int>(lesser<int64_t>(most, stride - block));
    unpack_panel(tile, table, block * kColumns, blocks, panel);
    for (int i = 0; i < kPanels<Reader>; ++i) {
      add_panel(x + block, stride, tokens, panel + i * kBlocks, blocks, i == 0 && tile.has_offsets(), sums);
    }
  }
}

}  // namespace tllm::TLLM_PATH
