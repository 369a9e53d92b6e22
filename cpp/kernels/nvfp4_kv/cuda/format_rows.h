// The formats whose tile is 16 plain rows: unquantized, fp8, and fp8_dynamic. Every format offers the same members:
//
//   Element          The 16-bit type that its codes meet the tensor cores in.
//   write            Quantizes and scatters new rows, with kScratchBytes of shared memory.
//   Span<kTiles>     That many tiles of keys and values in shared memory, with
//     fetch            which starts their copy from a source;
//     key_unit ...     what a product of unpacked codes must be multiplied by;
//     multiply_keys,   decode's two products, which unpack in registers and have the tokens on the rows. The
//     add_values       `token`, `key_channel` and `value_channel` of a fragment's element are the format's choice;
//     expand           which gives prefill the span as 16-bit rows.
#pragma once

#include "kernels/nvfp4_kv/cuda/new_rows.h"
#include "kernels/nvfp4_kv/cuda/sources.h"

namespace tllm::gpu {

// Keys and then values as [token][channel]. A row's padding moves the next one to other banks.
template <int kTiles, int kElementBytes>
struct TokenMajor {
  static constexpr int kTokens = kTiles * kTileTokens;
  static constexpr int kChunks = kDim * kElementBytes / 16;
  static constexpr int kRowBytes = 16 * (kChunks + 1);
  static constexpr int kRowsBytes = 2 * kTokens * kRowBytes;
  int start;

  TLLM_INLINE int key(int token, int byte) const { return start + token * kRowBytes + byte; }
  TLLM_INLINE int value(int token, int byte) const { return key(kTokens + token, byte); }

  // Rows past the end become zeros: a stale NaN would survive its weight of zero.
  template <int kThreads, class Source>
  TLLM_INLINE void fetch(const Source& source, int span) const {
    // A few threads share each row, so that a thread works out few addresses and a warp still reads whole lines.
    constexpr int kSharing = lesser(kChunks, greater(8, kThreads / kTokens));
    const uint32_t thread = copying_thread<kThreads>();
    TLLM_UNROLL
    for (int first = 0; first < kTokens; first += kThreads / kSharing) {
      const int row = first + thread / kSharing;
      // Rows of half the banks are written two at once, and those four apart lie in opposite halves.
      const int token = kChunks == 4 ? (row & ~7) + (row & 1) * 4 + (row & 7) / 2 : row;
      if (kThreads / kSharing > kTokens && token >= kTokens) return;
      const TokenRows from = source.rows(span, token, kElementBytes);
      TLLM_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += kSharing) {
        const int byte = 16 * (chunk + thread % kSharing);
        copy_async(key(token, byte), from.key + byte, from.valid && byte < source.call.key_dim * kElementBytes);
        copy_async(value(token, byte), from.value + byte, from.valid && byte < source.call.value_dim * kElementBytes);
      }
    }
  }

  static TLLM_INLINE int token(int matrix) { return 8 * matrix + lane_row(); }
};

// The row that a lane names to load 16 tokens by 32 bytes, if matrix 1 lies below matrix 0, or beside it.
struct Corner {
  int token, byte;
};
TLLM_INLINE Corner downward() { return {lane() & 15, lane() & 16}; }
TLLM_INLINE Corner rightward() { return {(lane() & 7) + (lane() >> 4) * 8, (lane() & 8) * 2}; }

template <class T, int kTiles>
struct WideSpan : TokenMajor<kTiles, 2> {
  using Element = T;
  static constexpr int kBytes = TokenMajor<kTiles, 2>::kRowsBytes;
  static constexpr int kExpandedBytes = 0, kSpareBytes = 0;
  static constexpr bool kTokenScales = false;

  static TLLM_INLINE float key_unit(const Call&) { return 1; }
  static TLLM_INLINE float value_unit(const Call&) { return 1; }
  static TLLM_INLINE int key_channel(int step, int i) { return 16 * step + 2 * lane_column() + i % 2 + i / 2 * 8; }
  static TLLM_INLINE int value_channel(int half) { return lane_row() + 8 * half; }

  TLLM_INLINE void multiply_keys(const Words<2>* query, Floats<4>* logits) const {
    const Corner at = downward();
    TLLM_UNROLL
    for (int i = 0; i < kBlocks * kTiles; ++i) {
      const int b = i / kTiles, tile = i % kTiles;
      mma(T{}, logits[tile], load_matrices(this->key(16 * tile + at.token, 32 * b + at.byte)), query[b][0],
          query[b][1]);
    }
  }

  TLLM_INLINE void add_values(const uint32_t* weights, Floats<4>* sums, int) const {
    const Corner at = rightward();
    TLLM_UNROLL
    for (int i = 0; i < kBlocks * kTiles; ++i) {
      const int b = i % kBlocks, tile = i / kBlocks;
      const Words<4> values = load_matrices_transposed(this->value(16 * tile + at.token, 32 * b + at.byte));
      mma(T{}, sums[b], values, weights[2 * tile], weights[2 * tile + 1]);
    }
  }

  static TLLM_INLINE float expanded_value_unit(const Call&) { return 1; }

  template <int kThreads>
  TLLM_INLINE WideSpan expand(int) const {
    return *this;
  }
};

// The E4M3 codes in bytes 1 and 3 as a float16 pair, kE4m3ShiftFactor times too small. No code gives a NaN.
TLLM_INLINE uint32_t odd_e4m3(uint32_t codes) { return pick_bits(codes, codes >> 1, 0x80008000u) & 0xBF80BF80u; }
TLLM_INLINE uint32_t even_e4m3(uint32_t codes) { return odd_e4m3(codes << 8); }

// The same, but a NaN code gives NaN. Append makes a whole row NaN or none of it, so a few of its channels are enough.
TLLM_INLINE uint32_t odd_e4m3_or_nan(uint32_t codes) {
  return odd_e4m3(codes) | (((codes & 0x7F007F00u) + 0x01000100u) >> 1 & 0x40004000u);
}

template <bool kDynamic, int kTiles>
struct Fp8Span : TokenMajor<kTiles, 1> {
  using Rows = TokenMajor<kTiles, 1>;
  using Element = Fp16;
  static constexpr int kBytes = Rows::kRowsBytes + (kDynamic ? 2 * Rows::kTokens * 4 : 0);
  static constexpr int kExpandedBytes = WideSpan<Fp16, kTiles>::kBytes, kSpareBytes = 0;
  static constexpr bool kTokenScales = kDynamic;

  TLLM_INLINE int scale_at(int side, int token) const {
    return this->start + Rows::kRowsBytes + (side * Rows::kTokens + token) * 4;
  }
  TLLM_INLINE float key_scale(int token) const { return load_shared<float>(scale_at(0, token)); }
  TLLM_INLINE float value_scale(int token) const { return load_shared<float>(scale_at(1, token)); }

  template <int kThreads>
  TLLM_INLINE void fetch(const PagedSource<kTiles>& source, int span) const {
    Rows::template fetch<kThreads>(source, span);
    if (const uint32_t thread = copying_thread<kThreads>(); kDynamic && thread < 2 * Rows::kTokens / 4) {
      const int side = thread / (Rows::kTokens / 4), token = thread % (Rows::kTokens / 4) * 4;
      const Layout::Tile tile = source.tile(span, token >> 4);
      const uint8_t* scales =
          side ? tile.values + kTileTokens * source.call.value_dim : tile.keys + kTileTokens * source.call.key_dim;
      copy_async(scale_at(side, token), scales + (token & 15) * 4, true);
    }
  }

  static TLLM_INLINE float key_unit(const Call& call) { return kE4m3ShiftFactor * (kDynamic ? 1 : call.key_scale()); }
  static TLLM_INLINE float value_unit(const Call& call) {
    return kE4m3ShiftFactor * (kDynamic ? 1 : call.value_scale());
  }
  static TLLM_INLINE int key_channel(int step, int i) { return 16 * step + 4 * lane_column() + i % 2 * 2 + i / 2; }
  static TLLM_INLINE int value_channel(int half) { return 2 * lane_row() + half; }

  TLLM_INLINE void multiply_keys(const Words<2>* query, Floats<4>* logits) const {
    const Corner at = downward();
    TLLM_UNROLL
    for (int i = 0; i < kBlocks / 2 * kTiles; ++i) {
      const int first = i / kTiles * 2, tile = i % kTiles;
      const Words<4> codes = load_matrices(this->key(16 * tile + at.token, 16 * first + at.byte));
      TLLM_UNROLL
      for (int b = 0; b < 2; ++b) {
        const uint32_t upper = codes[2 * b], lower = codes[2 * b + 1];
        const auto odd = [&](uint32_t x) { return first + b ? odd_e4m3(x) : odd_e4m3_or_nan(x); };
        const Words<4> keys{{even_e4m3(upper), even_e4m3(lower), odd(upper), odd(lower)}};
        mma(Fp16{}, logits[tile], keys, query[first + b][0], query[first + b][1]);
      }
    }
  }

  // Transposed as 16-bit elements, a word has two channels of two tokens.
  TLLM_INLINE void add_values(const uint32_t* weights, Floats<4>* sums, int) const {
    const Corner at = downward();
    TLLM_UNROLL
    for (int i = 0; i < kBlocks / 2 * kTiles; ++i) {
      const int first = i % (kBlocks / 2) * 2, tile = i / (kBlocks / 2);
      const Words<4> codes = load_matrices_transposed(this->value(16 * tile + at.token, 16 * first + at.byte));
      TLLM_UNROLL
      for (int b = 0; b < 2; ++b) {
        const uint32_t early = codes[2 * b], late = codes[2 * b + 1];
        const auto odd = [&](uint32_t x) { return first + b ? odd_e4m3(x) : odd_e4m3_or_nan(x); };
        const Words<4> values{{even_e4m3(early), odd(early), even_e4m3(late), odd(late)}};
        mma(Fp16{}, sums[first + b], values, weights[2 * tile], weights[2 * tile + 1]);
      }
    }
  }

  static TLLM_INLINE float expanded_value_unit(const Call& call) { return value_unit(call); }

  template <int kThreads>
  TLLM_INLINE WideSpan<Fp16, kTiles> expand(int to) const {
    const WideSpan<Fp16, kTiles> wide{{to}};
    TLLM_UNROLL
    for (int first = 0; first < 2 * Rows::kTokens * kDim / 8; first += kThreads) {
      const uint32_t item = first + fresh_thread_index();
      const int row = item / (kDim / 8), channel = item % (kDim / 8) * 8;  // The values' rows follow the keys'.
      const auto codes = load_shared<Words<2>>(this->key(row, channel));
      Words<4> pairs;
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t two = pick_bytes(codes[i / 2], 0, i % 2 ? 0x3020 : 0x1000);
        pairs[i] = i ? odd_e4m3(two) : odd_e4m3_or_nan(two);
      }
      store_shared(wide.key(row, 2 * channel), pairs);
    }
    sync<kThreads>();
    return wide;
  }
};

template <class T, bool kDynamic = false>
TLLM_INLINE void write_rows(const NewRows& rows) {
  const Slot slot = rows.slot(own_row());
  const float scale = kDynamic ? fmaxf(0x1p-126f, largest_in_row(rows.x, rows.dim) / kE4m3Max) : rows.scale;
  if (slot.tile == nullptr) return;
  T* tile = reinterpret_cast<T*>(slot.tile);
  for (int d = own_channel(); d < rows.dim; d += kBlockChannels) {
    const float x = rows.x.get(own_row(), d);
    tile[slot.token * rows.dim + d] = from_float<T>(sizeof(T) == 1 ? x / scale : x);
  }
  if (kDynamic && own_channel() == 0) reinterpret_cast<float*>(tile + kTileTokens * rows.dim)[slot.token] = scale;
}

template <class T>
struct WideFormat {
  using Element = T;
  template <int kTiles>
  using Span = WideSpan<T, kTiles>;
  static constexpr int kDecodeTiles = kDim <= 64 ? 2 : 1, kScratchBytes = 0;
  static TLLM_INLINE void write(const NewRows& rows) { write_rows<T>(rows); }
};

template <bool kDynamic>
struct Fp8Format {
  using Element = Fp16;
  template <int kTiles>
  using Span = Fp8Span<kDynamic, kTiles>;
  static constexpr int kDecodeTiles = kDim <= 128 ? 2 : 1, kScratchBytes = 0;
  static TLLM_INLINE void write(const NewRows& rows) { write_rows<E4m3, kDynamic>(rows); }
};

}  // namespace tllm::gpu
