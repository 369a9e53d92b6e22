// A product on quantized weights, which are read packed.
#pragma once

#include "common/parallel.h"
#include "common/products.h"
#include "kernels/gemm/integer_panels.h"

namespace tllm::TLLM_PATH {

// For one token, the codes go straight into the sums, and each group's sum is scaled once.
template <class Reader>
void multiply_one(const WeightTile<Reader>& tile, const float* x, float* sums) {
  constexpr int kChains = kTileVectors < 4 ? 2 : 1;  // Independent sums, to cover an addition's latency.
  const int64_t columns = tile.p.in_features, group_size = tile.p.group_size;
  Floats total[kTileVectors];
  TLLM_UNROLL
  for (int v = 0; v < kTileVectors; ++v) total[v] = splat(0);
  for (int64_t group = 0, k = 0; k < columns; ++group) {
    Floats part[kTileVectors][kChains], scale[kTileVectors];
    TLLM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) part[v][0] = splat(0), part[v][kChains - 1] = splat(0);
    for (const int64_t end = lesser(k + group_size, columns); k < end; k += kStepColumns) {
      const auto step = tile.step(k);
      TLLM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        Floats w[kStepColumns];
        tile.reader.expand(step, v, w);
        TLLM_UNROLL
        for (int j = 0; j < kStepColumns; ++j) {
          part[v][j % kChains] = fma(w[j], splat(x[k + j]), part[v][j % kChains]);
        }
      }
    }
    tile.scales(group, scale, tile.reader.unit);
    TLLM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      total[v] = fma(kChains > 1 ? part[v][0] + part[v][kChains - 1] : part[v][0], scale[v], total[v]);
    }
  }
  TLLM_UNROLL
  for (int v = 0; v < kTileVectors; ++v) store(sums + v * kLanes, total[v]);
}

// Calls use(column, vector, weights) for columns [begin, end) of a tile.
template <class Reader, class Use>
TLLM_INLINE void for_weights(const WeightTile<Reader>& tile, int64_t begin, int64_t end, Use use) {
  for (int64_t k = begin, group = begin / tile.p.group_size; k < end; ++group) {
    Floats scale[kTileVectors], offset[kTileVectors];
    tile.scales(group, scale, tile.reader.unit);
    tile.offsets(group, scale, tile.reader.unit, offset);
    for (const int64_t stop = lesser((group + 1) * tile.p.group_size, end); k < stop; k += kStepColumns) {
      const auto step = tile.step(k);
      TLLM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        Floats w[kStepColumns];
        tile.reader.expand(step, v, w);
        TLLM_UNROLL
        for (int j = 0; j < kStepColumns; ++j) use(k + j, v, fma(w[j], scale[v], offset[v]));
      }
    }
  }
}

// For up to kTokens tokens, whose sums all stay in registers. A token that is lacking repeats the last.
template <int kTokens, class Reader>
void multiply_few(const WeightTile<Reader>& tile, const float* x, int tokens, float* sums) {
  const float* rows[kTokens];
  Floats total[kTokens][kTileVectors];
  TLLM_UNROLL
  for (int i = 0; i < kTokens * kTileVectors; ++i) {
    rows[i / kTileVectors] = x + lesser(i / kTileVectors, tokens - 1) * tile.p.in_features;
    total[i / kTileVectors][i % kTileVectors] = splat(0);
  }
  for_weights(tile, 0, tile.p.in_features, [&](int64_t k, int v, Floats w) {
    TLLM_UNROLL
    for (int t = 0; t < kTokens; ++t) total[t][v] = fma(w, splat(rows[t][k]), total[t][v]);
  });
  TLLM_UNROLL
  for (int i = 0; i < kTokens * kTileVectors; ++i) store(sums + i * kLanes, total[i / kTileVectors][i % kTileVectors]);
}

// sums [tokens, kTileRows] += x [tokens, depth], `stride` apart, times the panel.
inline void add_panel(const float* x, int64_t stride, int tokens, const float* panel, int depth, float* sums) {
  for_chunks<kLanes == 16 ? 8 : 6>(tokens, [=](auto height, int token) {
    constexpr int kWidth = lesser(kTileVectors, height <= 3 || kLanes == 4 ? 4 : 2);
    for (int at = 0; at < kTileRows; at += kWidth * kLanes) {
      float* out = sums + token * kTileRows + at;
      outer_products<height, kWidth>(
          depth, [&](int r, int v) { return load(out + r * kTileRows + v * kLanes); },
          [&](int r, int64_t k) { return x[(token + r) * stride + k]; },
          [&](int64_t k, int v) { return load(panel + k * kTileRows + at + v * kLanes); },
          [&](int r, int v, Floats sum) { store(out + r * kTileRows + v * kLanes, sum); });
    }
  });
}

// For more tokens, a panel that fits the L1 cache is unpacked once for all of them.
template <class Reader>
void multiply_many(const WeightTile<Reader>& tile, const float* x, int tokens, float* sums) {
  constexpr int kPanelColumns = 128;
  alignas(kCacheLine) float panel[kPanelColumns * kTileRows];
  const int64_t columns = tile.p.in_features;
  memset(sums, 0, sizeof(float) * tokens * kTileRows);
  for (int64_t k = 0; k < columns; k += kPanelColumns) {
    const int depth = static_cast<int>(lesser<int64_t>(kPanelColumns, columns - k));
    for_weights(tile, k, k + depth,
                [&](int64_t column, int v, Floats w) { store(panel + (column - k) * kTileRows + v * kLanes, w); });
    add_panel(x + k, columns, tokens, panel, depth, sums);
  }
}

// In both of these, x is the block's inputs as floats, in fixed point, or rounded. This one writes up to
// kLinearTokens of them, from token `begin` of the block.
inline void widen_block(const PackedParams& p, const TokenBlock& block, int begin, float* x) {
  const int end = lesser<int>(begin + kLinearTokens, block.count);
  if (begin >= end) return;
  const auto round = [&](auto columns) {
    float* row = task_scratch().take<float>(p.in_features);
    for (int token = begin; token < end; ++token) {
      widen(p.dtype, p.x, (block.first + token) * p.in_features, p.in_features, row);
      auto* out = reinterpret_cast<RoundedInputs<columns>*>(x) + token * (p.in_features / columns);
      round_inputs(row, p.in_features, code_bias(p.element), out);
    }
  };
  if (with_rounded_inputs(p, block, round)) return;
  widen(p.dtype, p.x, (block.first + begin) * p.in_features, (end - begin) * p.in_features, x + begin * p.in_features);
  if (runs_in_integers(p, block)) to_fixed_point(x, p.in_features);
}

// `tile` counts within the block's expert.
inline void packed_linear(const PackedParams& p, const TokenBlock& block, const float* x, int64_t tile) {
  alignas(kCacheLine) float sums[kPackedTokens * kTileRows];
  const int64_t index = block.expert * ceil_div(p.out_features, kTileRows) + tile;
  prefetch_bytes<kTileRows * sizeof(float)>(p.factors + index * kTileRows);
  with_reader(p.element, [&](auto reader) {
    const WeightTile<decltype(reader)> weights(p, reader, index);
    if constexpr (!std::is_same_v<decltype(reader), ByteReader<E4m3>>) {
      const auto multiply = [&](auto columns) {
        multiply_rounded(weights, reinterpret_cast<const RoundedInputs<columns>*>(x), block.count, sums);
      };
      if (with_rounded_inputs(p, block, multiply)) return;
    }
    if constexpr (decltype(reader)::kBits < 8) {
      if (runs_in_integers(p, block)) {
        const auto* fixed = reinterpret_cast<const FixedInputs*>(x);
        return weights.has_offsets() ? multiply_integers<true>(weights, fixed, sums)
                                     : multiply_integers<false>(weights, fixed, sums);
      }
    } else if (block.count == 1 && !weights.has_offsets()) {
      return multiply_one(weights, x, sums);
    }
    if (block.count <= 2) return multiply_few<2>(weights, x, block.count, sums);
    if constexpr (kLanes == 16) {  // Narrower vectors have too few registers for more.
      if (block.count <= 4) return multiply_few<4>(weights, x, block.count, sums);
    }
    multiply_many(weights, x, block.count, sums);
  });
  const int64_t feature = tile * kTileRows, features = lesser<int64_t>(kTileRows, p.out_features - feature);
  for (int t = 0; t < block.count; ++t) {
    float* row = sums + t * kTileRows;
    for (int i = 0; i < kTileRows; i += kLanes) {
      const int64_t at = index * kTileRows + i;
      store(row + i, fma(load(row + i), load(p.factors + at), p.bias ? load(p.bias + at) : splat(0)));
    }
    narrow(row, features, p.dtype, p.out, (block.first + t) * p.out_features + feature);
  }
}

inline void packed_row(const PackedRowsParams& p, int64_t token) {
  const int64_t row = static_cast<const int64_t*>(p.x)[token];
  const float factor = p.factors[row] * static_cast<float>(p.scale);
  float* values = task_scratch().take<float>(p.in_features);
  with_reader(p.element, [&](auto reader) {
    const WeightTile<decltype(reader)> weights(p, reader, row / kTileRows);
    for_weights(weights, 0, p.in_features, [&](int64_t column, int v, Floats w) {
      if (v != row % kTileRows / kLanes) return;
      float lanes[kLanes];
      store(lanes, w);
      values[column] = lanes[row % kLanes] * factor;
    });
  });
  narrow(values, p.in_features, p.dtype, p.out, token * p.in_features);
}

}  // namespace tllm::TLLM_PATH
