// Reading one tile of packed weights. Its output features lie across the lanes, so no sum crosses lanes and one load
// fetches a scale for each of them.
#pragma once

#include "common/vector_math.h"
#include "kernels/gemm/params.h"

namespace tllm::TLLM_PATH {

constexpr int kTileVectors = kTileRows / kLanes;
constexpr int kBytesAhead = 4096;

// A reader's `expand` gives one vector of each of a step's columns: the codes' values over `unit`.
struct NibbleReader {
  static constexpr int kStepBytes = kTileRows * kStepColumns / 2;
  NibbleTable table;
  const int8_t* values;
  float unit;

  TLLM_INLINE void expand(const uint8_t* step, int vector, Floats* out) const {
    expand_nibbles(table, load_words(step + vector * sizeof(Words)), out);
  }
};

template <class T>
struct ByteReader {
  static constexpr int kStepBytes = kTileRows * kStepColumns;
  static constexpr float unit = std::is_same_v<T, E4m3> ? kE4m3ShiftFactor : 1;

  TLLM_INLINE void expand(const uint8_t* step, int vector, Floats* out) const {
    TLLM_UNROLL
    for (int j = 0; j < kStepColumns; ++j)
      out[j] = load(reinterpret_cast<const T*>(step) + j * kTileRows + vector * kLanes);
  }
};

// One tile's weights are (a code's value over `unit` - zero) * scale, before their factors.
template <class Reader>
struct WeightTile {
  const PackedParams& p;
  Reader reader;
  int64_t first_group;
  const uint8_t* codes;

  TLLM_INLINE WeightTile(const PackedParams& params, Reader codes_reader, int64_t tile)
      : p(params),
        reader(codes_reader),
        first_group(tile * ceil_div(p.in_features, p.group_size)),
        codes(p.codes + tile * (p.in_features / kStepColumns) * Reader::kStepBytes) {}

  TLLM_INLINE const uint8_t* step(int64_t column) const {
    const uint8_t* bytes = codes + column * (Reader::kStepBytes / kStepColumns);
    prefetch_bytes<Reader::kStepBytes>(bytes + kBytesAhead);
    return bytes;
  }

  TLLM_INLINE Floats zero(int64_t group, int vector, float unit) const {
    return load(p.zero_points + (first_group + group) * kTileRows + vector * kLanes) * splat(1 / unit);
  }

  TLLM_INLINE void scales(int64_t group, Floats* out, float unit) const {
    switch (p.scale_type) {
      case ScaleType::kFloat32:
        return read_scales<float>(group, unit, out);
      case ScaleType::kBfloat16:
        return read_scales<Bf16>(group, unit, out);
      case ScaleType::kFloat16:
        return read_scales<Fp16>(group, unit, out);
      case ScaleType::kE4m3:
        return read_scales<E4m3>(group, unit * kE4m3ShiftFactor, out);
      default:
        return read_scales<int8_t>(group, unit, out);
    }
  }

 private:
  template <class T>
  TLLM_INLINE void read_scales(int64_t group, float unit, Floats* out) const {
    const T* stored = static_cast<const T*>(p.scales) + (first_group + group) * kTileRows;
    prefetch_bytes<kTileRows * sizeof(T)>(stored + 16 * kTileRows);
    TLLM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      Floats scale = load(stored + v * kLanes);
      // E8M0 is a float's exponent. Adding 2^23 + 256 leaves the byte, read as unsigned, in the lowest bits.
      if constexpr (std::is_same_v<T, int8_t>) scale = abs(shift_to_exponent(scale + splat(0x1p23f + 256)));
      out[v] = scale * splat(unit);
    }
  }
};

template <class Function>
TLLM_INLINE void with_reader(WeightElement element, Function f) {
  static constexpr int8_t kInt4[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  switch (element) {
    case WeightElement::kInt4:
      return f(NibbleReader{nibble_table(kInt4), kInt4, 1 / kNibbleFactor});
    case WeightElement::kE2m1:
      return f(NibbleReader{nibble_table(kE2m1Doubled), kE2m1Doubled, 0.5f / kNibbleFactor});
    case WeightElement::kInt8:
      return f(ByteReader<int8_t>{});
    case WeightElement::kE4m3:
      return f(ByteReader<E4m3>{});
  }
}

}  // namespace tllm::TLLM_PATH
