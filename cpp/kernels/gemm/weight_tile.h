// Reading one tile of packed weights. Its output features lie across the lanes, so no sum crosses lanes and one load
// fetches a scale for each of them.
#pragma once

#include "common/vector_math.h"
#include "kernels/gemm/params.h"

namespace tllm::TLLM_PATH {

constexpr int kTileVectors = kTileRows / kLanes;
constexpr int kBytesAhead = 4096;

// A reader's `step` finds the codes of the step at a column. Its `expand` gives one vector of each of that step's
// columns: the codes' values over `unit`.
struct NibbleReader {
  static constexpr int kBits = 4;
  NibbleTable table;
  const int8_t* values;
  float unit;

  TLLM_INLINE static const uint8_t* step(const uint8_t* codes, int64_t column) {
    return codes + column * (kTileRows / 2);
  }
  TLLM_INLINE void expand(const uint8_t* step, int vector, Floats* out) const {
    expand_nibbles(table, load_words(step + vector * sizeof(Words)), out);
  }
};

constexpr int8_t kUint4[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Codes of 5 or 6 bits, less `bias`. A word of high bits serves several steps, the first in each nibble's lowest bits.
template <int kCodeBits>
struct WideReader {
  static constexpr int kBits = kCodeBits, kHighBits = kBits - 4, kSharers = 4 / kHighBits, kWordBytes = 4 * kTileRows;
  static constexpr float unit = 1 / kNibbleFactor;
  struct Step {
    const uint8_t *low, *high;
    int sharer;
  };
  struct HighTables {
    int8_t bits[kSharers][16], values[kSharers][16];
    constexpr explicit HighTables(int bias) : bits(), values() {
      for (int i = 0; i < kSharers * 16; ++i) {
        const int high = i % 16 >> i / 16 * kHighBits & ((1 << kHighBits) - 1);
        bits[i / 16][i % 16] = static_cast<int8_t>(high);
        values[i / 16][i % 16] = static_cast<int8_t>(16 * high - bias);
      }
    }
  };
  const HighTables& high;

  TLLM_INLINE static Step step(const uint8_t* codes, int64_t column) {
    const uint8_t* words = codes + (column >> 5) * (kBits * kWordBytes);
    const int at = static_cast<int>(column >> 3 & 3);
    return {words + at * kWordBytes, words + (4 + at / kSharers) * kWordBytes, at % kSharers};
  }
  TLLM_INLINE void expand(const Step& step, int vector, Floats* out) const {
    Floats upper[kStepColumns];
    expand_nibbles(nibble_table(kUint4), load_words(step.low + vector * sizeof(Words)), out);
    expand_nibbles(nibble_table(high.values[step.sharer]), load_words(step.high + vector * sizeof(Words)), upper);
    TLLM_UNROLL
    for (int j = 0; j < kStepColumns; ++j) out[j] = out[j] + upper[j];
  }
};

template <class T>
struct ByteReader {
  static constexpr int kBits = 8;
  static constexpr float unit = std::is_same_v<T, E4m3> ? kE4m3ShiftFactor : 1;

  TLLM_INLINE static const uint8_t* step(const uint8_t* codes, int64_t column) { return codes + column * kTileRows; }
  TLLM_INLINE void expand(const uint8_t* step, int vector, Floats* out) const {
    TLLM_UNROLL
    for (int j = 0; j < kStepColumns; ++j)
      out[j] = load(reinterpret_cast<const T*>(step) + j * kTileRows + vector * kLanes);
  }
};

// One tile's weights are a code's value over `unit` * scale + offset, before their factors.
template <class Reader>
struct WeightTile {
  static constexpr int kColumnBytes = kTileRows * Reader::kBits / 8;
  const PackedParams& p;
  Reader reader;
  int64_t first_group, first_block;
  const uint8_t* codes;

  TLLM_INLINE WeightTile(const PackedParams& params, Reader codes_reader, int64_t tile)
      : p(params),
        reader(codes_reader),
        first_group(tile * ceil_div(p.in_features, p.group_size)),
        first_block(tile * ceil_div(p.in_features, kBlockColumns)),
        codes(p.codes + tile * p.in_features * kColumnBytes) {}

  TLLM_INLINE auto step(int64_t column) const {
    prefetch_bytes<kColumnBytes * kStepColumns>(codes + column * kColumnBytes + kBytesAhead);
    return Reader::step(codes, column);
  }

  TLLM_INLINE bool has_offsets() const { return p.zero_points || p.offsets; }

  TLLM_INLINE void scales(int64_t group, Floats* out, float unit) const { read(p.scales, 0, group, unit, out); }

  // From the zero points or the offsets. `scale` is what `scales` gave for that `unit`.
  TLLM_INLINE void offsets(int64_t group, const Floats* scale, float unit, Floats* out) const {
    if (p.offsets) return read(p.offsets, 1, group, 1, out);
    const int8_t* zeros = p.zero_points ? p.zero_points + (first_group + group) * kTileRows : nullptr;
    TLLM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      out[v] = zeros ? load(zeros + v * kLanes) * splat(-1 / unit) * scale[v] : splat(0);
    }
  }

 private:
  TLLM_INLINE void read(const void* from, int side, int64_t group, float unit, Floats* out) const {
    switch (p.scale_type) {
      case ScaleType::kFloat32:
        return read_as<float>(from, group, unit, out);
      case ScaleType::kBfloat16:
        return read_as<Bf16>(from, group, unit, out);
      case ScaleType::kFloat16:
        return read_as<Fp16>(from, group, unit, out);
      case ScaleType::kE4m3:
        return read_as<E4m3>(from, group, unit * kE4m3ShiftFactor, out);
      case ScaleType::kE8m0:
        return read_as<int8_t, true>(from, group, unit, out);
      default:
        read_as<int8_t>(from, group, unit, out);
        const Fp16* block =
            p.block_scales + (2 * (first_block + group * p.group_size / kBlockColumns) + side) * kTileRows;
        prefetch(block + 8 * kTileRows);
        TLLM_UNROLL
        for (int v = 0; v < kTileVectors; ++v) out[v] = out[v] * load(block + v * kLanes);
    }
  }

  template <class T, bool kExponent = false>
  TLLM_INLINE void read_as(const void* from, int64_t group, float unit, Floats* out) const {
    const T* stored = static_cast<const T*>(from) + (first_group + group) * kTileRows;
    prefetch_bytes<kTileRows * sizeof(T)>(stored + 16 * kTileRows);
    TLLM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Floats scale = load(stored + v * kLanes);
      // E8M0 is a float's exponent. Adding 2^23 + 256 leaves the byte, read as unsigned, in the lowest bits.
      if constexpr (kExponent) scale = abs(shift_to_exponent(scale + splat(0x1p23f + 256)));
      out[v] = scale * splat(unit);
    }
  }
};

// Calls f once for each kind of reader, so that the compiler makes one copy of it for each.
template <class Function>
TLLM_INLINE void with_reader(WeightElement element, Function f) {
  static constexpr int8_t kInt4[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  static constexpr WideReader<5>::HighTables kUnsigned5(0), kSigned5(16);
  static constexpr WideReader<6>::HighTables kSigned6(32);
  switch (element) {
    case WeightElement::kInt8:
      return f(ByteReader<int8_t>{});
    case WeightElement::kE4m3:
      return f(ByteReader<E4m3>{});
    case WeightElement::kUint5:
    case WeightElement::kInt5:
      return f(WideReader<5>{element == WeightElement::kInt5 ? kSigned5 : kUnsigned5});
    case WeightElement::kInt6:
      return f(WideReader<6>{kSigned6});
    default:
      const bool is_float = element == WeightElement::kE2m1;
      const int8_t* values = is_float ? kE2m1Doubled : element == WeightElement::kInt4 ? kInt4 : kUint4;
      return f(NibbleReader{nibble_table(values), values, (is_float ? 0.5f : 1) / kNibbleFactor});
  }
}

}  // namespace tllm::TLLM_PATH
