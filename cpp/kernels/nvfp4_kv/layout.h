// Where each token lies in a page, and which keys a query reads from where. docs/kernels.md draws the layout.
#pragma once

#include "kernels/nvfp4_kv/params.h"

namespace tllm {

constexpr int kTileTokens = 16;
constexpr int kBlockChannels = 16;
constexpr int kMaxHeadDim = 512;
constexpr int kSegmentTokens = 64;   // So many positions share a key mean.
constexpr int kForeignRingRows = 4;  // In each of `ring_pages`.

// One head's keys, or values, of 16 tokens: the codes, then their scales.
TLLM_INLINE constexpr int tile_bytes(CacheFormat format, int dim) {
  switch (format) {
    case CacheFormat::kFloat32:
      return kTileTokens * dim * 4;
    case CacheFormat::kBfloat16:
    case CacheFormat::kFloat16:
      return kTileTokens * dim * 2;
    case CacheFormat::kFp8:
      return kTileTokens * dim;
    case CacheFormat::kFp8Dynamic:
      return kTileTokens * (dim + 4);
    case CacheFormat::kNvfp4:
      return kTileTokens * dim * 9 / 16;
  }
  return 0;
}

// Positions [begin, end). It is empty if end <= begin.
struct Range {
  int begin, end;
  TLLM_INLINE int size() const { return end > begin ? end - begin : 0; }
  TLLM_INLINE bool has(int position) const { return position >= begin && position < end; }
};

// The keys that one query sees, each in exactly one of the three ranges.
struct KeyRanges {
  Range first, packed, recent;
};

// One head's part of a [kv_heads, size] tensor that may be absent.
TLLM_INLINE const float* of_head(const float* tensor, int head, int size) {
  return tensor ? tensor + int64_t{head} * size : nullptr;
}

// A page is [head][keys, values][tile]. A ring page is rows of [head][key, value] in float16.
struct Layout {
  const AttentionParams& params;
  int key_dim, value_dim;  // Padded to whole blocks.
  int key_tile_bytes, value_tile_bytes, tiles_per_page;
  int head_bytes;  // One head's part of a page.
  int exact_row;   // Float16 values in one token's row of the ring.
  int ring_rows_per_page;

  TLLM_INLINE explicit Layout(const AttentionParams& p) : Layout(p, p.format) {}

  // For a build that knows the format.
  TLLM_INLINE Layout(const AttentionParams& p, CacheFormat format)
      : params(p),
        // Told that these are whole blocks, the compiler drops bounds checks from the GPU's decode loop.
        key_dim(static_cast<int>(p.key.padded_dim) / kBlockChannels * kBlockChannels),
        value_dim(static_cast<int>(p.value.padded_dim) / kBlockChannels * kBlockChannels),
        key_tile_bytes(tile_bytes(format, key_dim)),
        value_tile_bytes(tile_bytes(format, value_dim)),
        tiles_per_page(static_cast<int>(p.tokens_per_block) / kTileTokens),
        head_bytes(tiles_per_page * (key_tile_bytes + value_tile_bytes)),
        exact_row(static_cast<int>(p.kv_heads) * (key_dim + value_dim)),
        ring_rows_per_page(p.ring_pages ? kForeignRingRows : head_bytes / (2 * (key_dim + value_dim))) {}

  TLLM_INLINE int group() const { return static_cast<int>(params.heads) / static_cast<int>(params.kv_heads); }

  // A key or value with a channel that is not under this magnitude is stored as all NaN. Saturating it would give a
  // wrong answer, and a softmax can lose an infinite key.
  TLLM_INLINE float overflow() const {
    return params.format == CacheFormat::kFloat16 || params.ring_table ? kFp16Overflow : bit_cast<float>(0x7F800000u);
  }

  // The soft cap in log2 units, or 0. A cap acts on whole logits, so under one they include the key mean's share.
  TLLM_INLINE float log2_cap() const { return static_cast<float>(params.soft_cap) * kLog2E; }

  struct alignas(16) Tile {
    uint8_t *keys, *values;
  };

  TLLM_INLINE uint8_t* head_in_page(int sequence, int head, int page_index) const {
    const int32_t page = params.block_table[sequence * params.block_table_width + page_index];
    return params.pages + page * params.page_stride + int64_t{head} * head_bytes;
  }

  // The tile that holds tokens 16 * index and up.
  TLLM_INLINE Tile tile(int sequence, int head, int index) const {
    uint8_t* keys = head_in_page(sequence, head, index / tiles_per_page);
    uint8_t* values = keys + tiles_per_page * key_tile_bytes;
    const int at = index % tiles_per_page;
    return {keys + at * key_tile_bytes, values + at * value_tile_bytes};
  }

  // The mean of that position's segment. The last one also serves every position beyond it.
  TLLM_INLINE const Fp16* segment_mean(int head, int position) const {
    if (params.segment_means == nullptr) return nullptr;
    const int segment = lesser(position / kSegmentTokens, static_cast<int>(params.num_segments) - 1);
    return params.segment_means + (head * params.num_segments + segment) * key_dim;
  }

  TLLM_INLINE const float* query_map(int head) const {
    return of_head(params.query_map, head, (key_dim + 1) * key_dim);
  }

  TLLM_INLINE int first_rows() const { return static_cast<int>(params.ring_first); }
  TLLM_INLINE int recent_rows() const {
    return greater(static_cast<int>(params.ring_recent + params.spare_ring_rows), 1);
  }

  // Whether the ring holds a token once the sequence has `end` of them.
  TLLM_INLINE bool stays_exact(int position, int end) const {
    return position < first_rows() || position >= end - recent_rows();
  }

  TLLM_INLINE Fp16* ring_row(int sequence, int position) const {
    const int slot = position < first_rows() ? position : first_rows() + position % recent_rows();
    const int32_t page = params.ring_table[sequence * params.ring_table_width + slot / ring_rows_per_page];
    uint8_t* rows = params.ring_pages
                        ? params.ring_pages + page * (int64_t{sizeof(Fp16)} * kForeignRingRows * exact_row)
                        : params.pages + page * params.page_stride;
    return reinterpret_cast<Fp16*>(rows) + int64_t{slot % ring_rows_per_page} * exact_row;
  }

  // The rule that makes results independent of chunking: query i reads key j exactly if j < ring_first or
  // i - j < ring_recent, as far as the ring holds it, and from its page otherwise.
  TLLM_INLINE KeyRanges keys_of(const Sequence& s, int query) const {
    int begin = params.window > 0 && query >= params.window ? query + 1 - static_cast<int>(params.window) : 0;
    if (params.chunk > 0) begin = greater(begin, query - query % static_cast<int>(params.chunk));
    const int end = params.causal ? query + 1 : s.past + s.new_tokens;
    if (params.ring_table == nullptr) return {{begin, begin}, {begin, end}, {end, end}};
    const int packed = clamp(s.exact_first, begin, end);
    const int nearest = query + 1 - static_cast<int>(params.ring_recent);
    const int recent = clamp(nearest, clamp(s.past - s.exact_recent, packed, end), end);
    return {{begin, packed}, {packed, recent}, {recent, end}};
  }
};

}  // namespace tllm
