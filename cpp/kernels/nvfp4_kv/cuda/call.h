// What the launches of one attention call share. tensorrt_llm/_torch/kernels/cuda/attention.py fills `Params`.
#pragma once

#include "kernels/nvfp4_kv/cuda/warp.h"
#include "kernels/nvfp4_kv/layout.h"

namespace tllm::gpu {

// A build serves one cache format, and head sizes up to kDim. Channels beyond the real ones are zeros on chip.
constexpr auto kFormat = static_cast<CacheFormat>(TLLM_FORMAT);
constexpr int kDim = TLLM_DIM;
constexpr int kBlocks = kDim / kBlockChannels;
constexpr bool kMayHaveRing = kFormat >= CacheFormat::kFp8;  // Only a quantized cache has exact tokens.

// A logit in log2 units is factor × (the prepared query · the stored key) + offset.
struct alignas(8) QueryScale {
  float factor, offset;
};

// A softmax over some of a query's keys, in log2 units: weight = 2^(logit - top).
struct alignas(8) Softmax {
  float top, total;
};

// The work of one decode warp for each KV head: the keys `range` from their pages, or else all the exact keys.
struct alignas(16) Piece {
  int sequence;  // Negative in the unused entries.
  int exact;
  Range range;
};

// The work of one prefill block for each KV head. Row r is new token r / group, in the group's query head r % group.
struct alignas(8) RowTile {
  int sequence;  // Negative in the unused entries.
  int first_row;
};

struct Params {
  AttentionParams attention;
  const float* layer_scales;  // [1, key scale, value scale] in place of the sides' own, or null.

  // Scratch that the first launch writes.
  Fp16* staged;              // [tokens] ring rows: the new tokens.
  Fp16* displaced;           // [tokens] ring rows: what each new token pushed out of the ring.
  uint16_t* queries;         // [kv_heads, tokens, group, kDim] in the stored basis and the format's operand type.
  QueryScale* query_scales;  // [kv_heads, tokens, group]
  Piece* pieces;             // [max_pieces]
  Range* pieces_of;          // [num_sequences]
  RowTile* row_tiles;        // [max_row_tiles]
  // Scratch that decode writes.
  Softmax* partial_softmax;  // [max_pieces, heads]
  float* partial_sums;       // [max_pieces, heads, kDim]

  int64_t piece_budget;  // How many pieces all contexts together are cut into, before each rounds up.
  int64_t max_pieces, max_row_tiles;
};

struct Call : Layout {
  const Params& scratch;

  TLLM_INLINE explicit Call(const Params& p) : Layout(p.attention, kFormat), scratch(p) {}

  TLLM_INLINE int kv_heads() const { return static_cast<int>(params.kv_heads); }

  TLLM_INLINE float key_scale() const {
    return scratch.layer_scales ? scratch.layer_scales[1] : static_cast<float>(params.key.scale);
  }
  TLLM_INLINE float value_scale() const {
    return scratch.layer_scales ? scratch.layer_scales[2] : static_cast<float>(params.value.scale);
  }

  // Where the rows of a KV head begin in `queries` and `query_scales`, from that token on.
  TLLM_INLINE int64_t query_row(int kv_head, int token) const { return (kv_head * params.tokens + token) * group(); }

  // Where the row that token `position` pushes out of the ring waits for the queries that still need it.
  TLLM_INLINE Fp16* displaced_by(const Sequence& s, int position) const {
    return scratch.displaced + int64_t{s.token_start + (position - s.past) % recent_rows()} * exact_row;
  }

  TLLM_INLINE Fp16* staged_row(const Sequence& s, int position) const {
    return scratch.staged + int64_t{s.token_start + position - s.past} * exact_row;
  }

  // A token's row as the ring held it before this call, or would hold it.
  TLLM_INLINE const Fp16* exact(int sequence, const Sequence& s, int position) const {
    if (position >= s.past) return staged_row(s, position);
    if (!params.updates_ring || stays_exact(position, s.past + s.new_tokens)) return ring_row(sequence, position);
    return displaced_by(s, position + recent_rows());
  }
};

}  // namespace tllm::gpu
