// One token times 4- to 6-bit weights, in 8-bit dot products. That takes half the instructions of floats, so memory
// sets the pace. Each input is two bytes of a 16-bit fixed-point number, which is finer than a 16-bit float's rounding.
#pragma once

#include "kernels/gemm/weight_tile.h"

namespace tllm::TLLM_PATH {

constexpr int kInputBlock = 2 * kStepColumns;  // More would overflow a 16-bit accumulator.
constexpr int kCodeBias = 12;                  // Makes every code positive, as the dot product needs.

// An input is step * (256 * its high byte + its low byte).
struct FixedInputs {
  uint32_t bytes[2][4];  // [high, low][a step's even columns, its odd ones, and the next step's]
  uint32_t start[2];     // What takes kCodeBias out again.
  float step;
  float sum;
};
static_assert(sizeof(FixedInputs) <= kInputBlock * sizeof(float));

TLLM_INLINE bool runs_in_integers(const PackedParams& p, const TokenBlock& block) {
  const bool has_nibbles = p.element != WeightElement::kInt8 && p.element != WeightElement::kE4m3;
  return block.count == 1 && has_nibbles && p.in_features % kInputBlock == 0 && p.group_size % kInputBlock == 0;
}

// Overwrites the floats with their FixedInputs.
inline void to_fixed_point(float* x, int64_t count) {
  for (int64_t block = 0; block < count / kInputBlock; ++block) {
    const float* values = x + block * kInputBlock;
    const float step = greater(max_magnitude(values, kInputBlock), 0x1p-100f) / (127 * 256), inverse = 1 / step;
    int8_t bytes[2][kInputBlock];
    int totals[2] = {0, 0};
    float sum = 0;
    for (int i = 0; i < kInputBlock; ++i) {
      // The sum's lowest bits are the rounded product, and NaN gives some number.
      const auto whole = static_cast<int16_t>(bit_cast<uint32_t>(values[i] * inverse + 0x1.8p23f));
      const int at = i / 8 * 8 + i % 2 * 4 + i % 8 / 2;
      totals[0] += bytes[0][at] = static_cast<int8_t>((whole + 128) >> 8);
      totals[1] += bytes[1][at] = static_cast<int8_t>(whole);
      sum += values[i];
    }
    // Through `sum`, an input that is not finite reaches the result.
    FixedInputs fixed{
        {}, {accumulator_word(-kCodeBias * totals[0]), accumulator_word(-kCodeBias * totals[1])}, step + sum * 0, sum};
    memcpy(fixed.bytes, bytes, sizeof bytes);
    memcpy(reinterpret_cast<char*>(x) + block * sizeof fixed, &fixed, sizeof fixed);
  }
}

// High bits have dot products of their own, since whole codes of 5 or 6 bits would overflow a 16-bit accumulator.
template <bool kOffsets, class Reader>
void multiply_integers(const WeightTile<Reader>& tile, const FixedInputs* x, float* sums) {
  constexpr bool kWide = Reader::kBits > 4;
  const int64_t columns = tile.p.in_features, group_size = tile.p.group_size;
  const float unit = tile.reader.unit * kNibbleFactor;
  int8_t table[16];
  for (int i = 0; i < 16; ++i) {
    if constexpr (kWide) {
      table[i] = static_cast<int8_t>(i + kCodeBias);
    } else {
      table[i] = static_cast<int8_t>(tile.reader.values[i] + kCodeBias);
    }
  }
  Floats total[kTileVectors];
  TLLM_UNROLL
  for (int v = 0; v < kTileVectors; ++v) total[v] = splat(0);
  for (int64_t group = 0, k = 0; k < columns; ++group) {
    Floats scale[kTileVectors];
    float inputs = 0;
    tile.scales(group, scale, unit);
    for (const int64_t end = lesser(k + group_size, columns); k < end; k += kInputBlock, ++x) {
      const decltype(tile.step(k)) steps[2] = {tile.step(k), tile.step(k + kStepColumns)};
      if constexpr (kOffsets) inputs += x->sum;
      TLLM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const auto product = [&](uint32_t high_start, uint32_t low_start, auto words_of, auto table_of) {
          Words dots[2] = {splat_word(high_start), splat_word(low_start)};
          TLLM_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Words packed = load_words(words_of(steps[i / 2]) + v * sizeof(Words));
            const int8_t* values = table_of(steps[i / 2]);
            const Words codes = i % 2 ? lookup_nibbles<4>(values, packed) : lookup_nibbles<0>(values, packed);
            dots[0] = dot_keys(dots[0], codes, splat_word(x->bytes[0][i]));
            dots[1] = dot_keys(dots[1], codes, splat_word(x->bytes[1][i]));
          }
          return fma(dot_total(dots[0]), splat(256), dot_total(dots[1]));
        };
        const auto low_table = [&](const auto&) -> const int8_t* { return table; };
        Floats part;
        if constexpr (kWide) {
          const auto& high = tile.reader.high;
          const Floats low = product(x->start[0], x->start[1], [](const auto& s) { return s.low; }, low_table);
          const Floats upper =
              product(0, 0, [](const auto& s) { return s.high; }, [&](const auto& s) { return high.bits[s.sharer]; });
          part = fma(fma(upper, splat(16), low), splat(x->step), splat(high.values[0][0] * x->sum));
        } else {
          part = product(x->start[0], x->start[1], [](const uint8_t* s) { return s; }, low_table) * splat(x->step);
        }
        total[v] = fma(part, scale[v], total[v]);
      }
    }
    if constexpr (kOffsets) {
      Floats offset[kTileVectors];
      tile.offsets(group, scale, unit, offset);
      TLLM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) total[v] = fma(offset[v], splat(inputs), total[v]);
    }
  }
  TLLM_UNROLL
  for (int v = 0; v < kTileVectors; ++v) store(sums + v * kLanes, total[v]);
}

}  // namespace tllm::TLLM_PATH
