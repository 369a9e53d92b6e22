// NVFP4 tiles in shared memory, and the products that read them packed. format_rows.h describes the members.
#pragma once

#include "kernels/nvfp4_kv/cuda/format_rows.h"
#include "kernels/nvfp4_kv/nvfp4.h"

namespace tllm::gpu {

// Without the hardware's conversion, a code's bits go straight to their places in a float16, which is then this many
// times too small.
constexpr float kCodeUnit = kHardwareFp4 ? 1 : 0x1p14f;

// Which of a word's eight codes `unpack` puts in that half of that pair.
TLLM_INLINE constexpr int code_in(int pair, int half) {
  return kHardwareFp4 ? pair + 4 * half : pair % 2 + pair / 2 * 4 + 2 * half;
}

TLLM_INLINE Words<4> unpack(uint32_t codes) {
  if constexpr (kHardwareFp4) return convert_e2m1(codes);
  constexpr uint32_t kSigns = 0x80808080u, kFloat16Bits = 0x8E008E00u;
  // One multiply-add does both shifts of the low codes. They overlap in bit 4, which adds 1 to a negative code and
  // could wrap it. Adding 15 takes that back, flips no sign but zero's, and carries only into a bit that is not used.
  const uint32_t low = (codes & 0x0F0F0F0Fu) * (2 + 16) + 0xF0F0F0F0u, high = pick_bits(codes, codes >> 3, kSigns);
  return {{(low << 8) & kFloat16Bits, low & kFloat16Bits, (high << 8) & kFloat16Bits, high & kFloat16Bits}};
}

// The pair of half `from_a` of a and half `from_b` of b.
TLLM_INLINE uint32_t join_halves(uint32_t a, int from_a, uint32_t b, int from_b) {
  return pick_bytes(a, b, 0x5410 + 0x22 * from_a + 0x2200 * from_b);
}

// Scales a and b of eight as a pair, kE4m3ShiftFactor times too small. kNanScale gives NaN.
TLLM_INLINE uint32_t scale_pair(Words<2> scales, int a, int b) {
  constexpr uint32_t kFloat16Bits = 0x7F807F80u;
  if (b == a + 2 && a % 4 < 2) return (a % 2 ? scales[a / 4] >> 1 : scales[a / 4] << 7) & kFloat16Bits;
  return (pick_bytes(scales[0], scales[1], a + (b << 8)) << 7) & kFloat16Bits;
}

// Eight tokens' scales, paired as `unpack` pairs their codes.
TLLM_INLINE Words<4> scale_pairs(Words<2> scales) {
  Words<4> pairs;
  TLLM_UNROLL
  for (int i = 0; i < 4; ++i) pairs[i] = scale_pair(scales, code_in(i, 0), code_in(i, 1));
  return pairs;
}

// A code times its scale is exact in float16, but only if a code that is too small meets a scale that is large.
constexpr float kProductUnit = kHardwareFp4 ? kE4m3ShiftFactor : 0x1p7f;
TLLM_INLINE uint32_t for_product(uint32_t scales) {
  return kHardwareFp4 ? scales : multiply_pairs(scales, 0x78007800u);
}

// Codes as [side][tile][block][8 chunks of 16 bytes], then scales as [side][block][tile][16 tokens]. Within a block the
// chunks are shuffled, so that the lanes of one load meet different banks.
template <int kTiles>
struct Nvfp4Span {
  using Element = Fp16;
  static constexpr int kCodeBytes = 2 * kTiles * kBlocks * kBlockBytes;
  static constexpr int kScaleChunks = 2 * kBlocks * kTiles;
  static constexpr int kBytes = kCodeBytes + 16 * kScaleChunks;
  static constexpr int kExpandedBytes = WideSpan<Fp16, kTiles>::kBytes;
  static constexpr int kSpareBytes = kBlocks * 64;  // The values' scales as float16.
  static constexpr bool kTokenScales = false;
  int start;

  TLLM_INLINE int codes(int side, int tile, int block, int chunk) const {
    const int shuffled = chunk ^ (2 * ((side ? tile : block) & 3));
    return start + ((side * kTiles + tile) * kBlocks + block) * kBlockBytes + 16 * shuffled;
  }
  TLLM_INLINE int scales(int side, int tile, int block) const {
    return start + kCodeBytes + 16 * ((side * kBlocks + block) * kTiles + tile);
  }

  // Tokens past the end need no care here: any code is finite, and append has cleared their scales.
  template <int kThreads>
  TLLM_INLINE void fetch(const PagedSource<kTiles>& source, int span) const {
    constexpr int kChunks = 8 * kBlocks;  // In one side of one tile.
    constexpr int kSharing = lesser(kThreads, kChunks);
    const uint32_t thread = copying_thread<kThreads>();
    const int key_chunks = source.call.key_dim >> 1, value_chunks = source.call.value_dim >> 1;
    TLLM_UNROLL
    for (int first_tile = 0; first_tile < kTiles; first_tile += kThreads / kSharing) {
      const int index = first_tile + (kThreads > kSharing ? thread / kSharing : 0);
      const Layout::Tile tile = source.tile(span, index);
      TLLM_UNROLL
      for (int first = 0; first < kChunks; first += kSharing) {
        const int chunk = first + thread % kSharing;
        copy_async(codes(0, index, chunk >> 3, chunk & 7), tile.keys + 16 * chunk, chunk < key_chunks);
        copy_async(codes(1, index, chunk >> 3, chunk & 7), tile.values + 16 * chunk, chunk < value_chunks);
      }
    }
    TLLM_UNROLL
    for (int first = 0; first < kScaleChunks; first += kThreads) {
      const uint32_t chunk = first + thread;
      if (kScaleChunks < kThreads && chunk >= kScaleChunks) return;
      const int side = chunk / (kBlocks * kTiles), block = chunk / kTiles % kBlocks, index = chunk % kTiles;
      const Layout::Tile tile = source.tile(span, index);
      const int dim = side ? source.call.value_dim : source.call.key_dim;
      copy_async(scales(side, index, block), tile_scales(side ? tile.values : tile.keys, dim, block),
                 block * kBlockChannels < dim);
    }
  }

  // Decode takes two tiles. For keys, fragment row g has tokens 4g to 4g + 3, and column t has blocks t, t + 4, ...
  static TLLM_INLINE float key_unit(const Call& call) { return kProductUnit * call.key_scale(); }
  static TLLM_INLINE float value_unit(const Call& call) { return kCodeUnit * kE4m3ShiftFactor * call.value_scale(); }
  static TLLM_INLINE int token(int matrix) { return 4 * lane_row() + matrix; }
  static TLLM_INLINE int key_channel(int step, int i) {
    return 16 * (step / 4 * 4 + lane_column()) + step / 2 % 2 * 8 + code_in(step % 2 * 2 + i / 2, i % 2);
  }
  static TLLM_INLINE int value_channel(int half) { return 2 * lane_row() + half; }

  TLLM_INLINE void multiply_keys(const Words<2>* query, Floats<4>* logits) const {
    const int tile = lane_row() >> 2, quad = lane_row() & 3;
    TLLM_UNROLL
    for (int first = 0; first < kBlocks; first += 4) {
      const int block = first + lane_column();
      const Words<2> bytes{{load_shared<uint32_t>(scales(0, tile, block) + 4 * quad), 0}};
      const uint32_t even = for_product(scale_pair(bytes, 0, 2)), odd = for_product(scale_pair(bytes, 1, 3));
      const uint32_t steps[4] = {repeat_half<0>(even), repeat_half<0>(odd), repeat_half<1>(even), repeat_half<1>(odd)};
      TLLM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto words = load_shared<Words<4>>(codes(0, tile, block, 4 * half + quad));
        TLLM_UNROLL
        for (int m = 0; m < 2; ++m) {
          const Words<4> rows[2] = {unpack(words[2 * m]), unpack(words[2 * m + 1])};
          TLLM_UNROLL
          for (int k = 0; k < 2; ++k) {
            Words<4> keys;
            TLLM_UNROLL
            for (int i = 0; i < 4; ++i) keys[i] = multiply_pairs(rows[i % 2][2 * k + i / 2], steps[2 * m + i % 2]);
            const Words<2> q = query[first + 2 * half + k];
            mma(Fp16{}, logits[m], keys, q[0], q[1]);
          }
        }
      }
    }
  }

  // For values, column t has tokens 8t to 8t + 7. A product covers one block, so its scales go on the weights, which
  // are half as many as the codes.
  TLLM_INLINE void add_values(const uint32_t* weights, Floats<4>* sums, int spare) const {
    TLLM_UNROLL
    for (int first = 0; first < kBlocks * 4;
         first += kWarp) {  // All rows need the same scales, so they share the work.
      if (const int item = first + lane(); kBlocks * 4 >= kWarp || item < kBlocks * 4) {
        store_shared(spare + 16 * item, scale_pairs(load_shared<Words<2>>(scales(1, 0, 0) + 8 * item)));
      }
    }
    uint32_t paired[4];  // weights[i] has the column's tokens i and i + 4.
    TLLM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int a = code_in(i, 0), b = code_in(i, 1);
      paired[i] = kHardwareFp4 ? weights[i] : join_halves(weights[a % 4], a / 4, weights[b % 4], b / 4);
    }
    sync_warp();
    const int tile = lane_column() >> 1, chunk = 4 * (lane_column() & 1) + (lane_row() >> 1);
    TLLM_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const auto words = load_shared<Words<2>>(codes(1, tile, b, chunk) + 8 * (lane_row() & 1));
      const auto steps = load_shared<Words<4>>(spare + 16 * (4 * b + lane_column()));
      const Words<4> even = unpack(words[0]), odd = unpack(words[1]);
      TLLM_UNROLL
      for (int k = 0; k < 4; k += 2) {
        mma(Fp16{}, sums[b], {{even[k], odd[k], even[k + 1], odd[k + 1]}}, multiply_pairs(paired[k], steps[k]),
            multiply_pairs(paired[k + 1], steps[k + 1]));
      }
    }
  }

  static TLLM_INLINE float expanded_value_unit(const Call& call) { return kProductUnit * call.value_scale(); }

  template <int kThreads>
  TLLM_INLINE WideSpan<Fp16, kTiles> expand(int to) const {
    const WideSpan<Fp16, kTiles> wide{{to}};
    TLLM_UNROLL
    for (int first = 0; first < kTiles * kBlocks * 8; first += kThreads) {
      const uint32_t item = first + fresh_thread_index();
      const int tile = item / (kBlocks * 8), eight = item % (kBlocks * 8);
      expand_keys(wide, tile, eight % (2 * kBlocks) >> 1, eight & 1, eight / (2 * kBlocks));
      expand_values(wide, tile, eight % (4 * kBlocks) >> 2, eight / (4 * kBlocks), eight & 3);
    }
    sync<kThreads>();
    return wide;
  }

 private:
  // Eight channels of four tokens.
  TLLM_INLINE void expand_keys(WideSpan<Fp16, kTiles> wide, int tile, int block, int half, int quad) const {
    const auto words = load_shared<Words<4>>(codes(0, tile, block, 4 * half + quad));
    const auto bytes = load_shared<uint32_t>(scales(0, tile, block) + 4 * quad);
    TLLM_UNROLL
    for (int token = 0; token < 4; ++token) {
      const uint32_t step = for_product(scale_pair({{bytes, 0}}, token, token));
      const Words<4> x = unpack(words[token]);
      Words<4> row;
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) row[i] = multiply_pairs(join_codes(x, 2 * i, x, 2 * i + 1), step);
      store_shared(wide.key(16 * tile + 4 * quad + token, 32 * block + 16 * half), row);
    }
  }

  // Four channels of eight tokens.
  TLLM_INLINE void expand_values(WideSpan<Fp16, kTiles> wide, int tile, int block, int half, int quad) const {
    const auto words = load_shared<Words<4>>(codes(1, tile, block, 4 * half + quad));
    const Words<4> steps = scale_pairs(load_shared<Words<2>>(scales(1, tile, block) + 8 * half));
    Words<4> x[4];
    TLLM_UNROLL
    for (int c = 0; c < 4; ++c) {
      x[c] = unpack(words[c]);
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) x[c][i] = multiply_pairs(x[c][i], for_product(steps[i]));
    }
    TLLM_UNROLL
    for (int token = 0; token < 8; ++token) {
      const Words<2> row{{join_codes(x[0], token, x[1], token), join_codes(x[2], token, x[3], token)}};
      store_shared(wide.value(16 * tile + 8 * half + token, 32 * block + 8 * quad), row);
    }
  }

  // The pair of code i of one unpacked word and code j of another.
  static TLLM_INLINE uint32_t join_codes(Words<4> a, int i, Words<4> b, int j) {
    const auto pair = [](int code) { return kHardwareFp4 ? code % 4 : code % 2 + code / 4 * 2; };
    const auto half = [](int code) { return kHardwareFp4 ? code / 4 : code / 2 % 2; };
    return join_halves(a[pair(i)], half(i), b[pair(j)], half(j));
  }
};

}  // namespace tllm::gpu
