// Shares a call's work out among blocks. One warp does it on the device, so that no launch depends on the lengths.
#pragma once

#include "kernels/nvfp4_kv/cuda/call.h"

namespace tllm::gpu {

// Each warp of a prefill block has this many tiles of 16 rows. Larger heads leave registers for fewer.
constexpr int kPrefillWarps = kDim <= 256 ? 4 : 2;
constexpr int kPrefillRowTiles = kDim <= 128 ? 2 : 1;
constexpr int kPrefillRows = kPrefillWarps * kPrefillRowTiles * 16;

constexpr int kStrideTokens = 2 * kTileTokens;  // Contexts are cut at multiples of this.
constexpr int kShortestPiece = 8;               // In strides. Below it, merging costs more than splitting gains.

TLLM_INLINE Sequence sequence_or_padding(const Call& call, int index) {
  return index < call.params.num_sequences ? call.params.sequences[index] : Sequence{};
}

TLLM_INLINE Range decode_keys(const Call& call, const Sequence& s) {
  return s.new_tokens == 1 ? call.keys_of(s, s.past).packed : Range{};
}

TLLM_INLINE int strides_in(Range keys) {
  return keys.size() ? ceil_div(keys.end - (keys.begin & -kStrideTokens), kStrideTokens) : 0;
}

// All pieces are about equally long, so one long sequence among short ones still fills the GPU.
TLLM_INLINE void plan_decode(const Call& call) {
  const AttentionParams& p = call.params;
  const Params& scratch = call.scratch;
  uint32_t work = 0;
  for (int i = lane(); i < p.num_sequences; i += kWarp) work += strides_in(decode_keys(call, p.sequences[i]));
  const uint32_t budget = static_cast<uint32_t>(scratch.piece_budget);
  const int longest = greater(kShortestPiece, ceil_div(sum_lanes<1, kWarp>(work), budget));

  int next = 0;
  for (int first = 0; first < p.num_sequences; first += kWarp) {
    const int i = first + lane();
    const Sequence s = sequence_or_padding(call, i);
    const Range keys = decode_keys(call, s);
    const int strides = strides_in(keys), exact = s.new_tokens == 1 && p.ring_table;
    const int splits = strides && p.splits ? static_cast<int>(p.splits) : ceil_div(strides, longest);
    const int at = claim_slots(exact + splits, next);
    if (i < p.num_sequences) scratch.pieces_of[i] = {at, at + exact + splits};
    if (exact) scratch.pieces[at] = {i, 1, {}};
    const int length = splits ? ceil_div(strides, splits) * kStrideTokens : 0;
    for (int j = 0, begin = keys.begin & -kStrideTokens; j < splits; ++j, begin += length) {
      scratch.pieces[at + exact + j] = {i, 0, {greater(begin, keys.begin), lesser(begin + length, keys.end)}};
    }
  }
  for (int i = next + lane(); i < scratch.max_pieces; i += kWarp) scratch.pieces[i] = {-1, 0, {}};
}

// Later rows see more keys, so they come first and the short blocks fill the gaps at the end.
TLLM_INLINE void plan_prefill(const Call& call) {
  const Params& scratch = call.scratch;
  int next = 0;
  for (int first = 0; first < call.params.num_sequences; first += kWarp) {
    const int i = first + lane(), tokens = sequence_or_padding(call, i).new_tokens;
    const int tiles = tokens > 1 ? ceil_div(tokens * call.group(), kPrefillRows) : 0, at = claim_slots(tiles, next);
    for (int j = 0; j < tiles; ++j) scratch.row_tiles[at + j] = {i, (tiles - 1 - j) * kPrefillRows};
  }
  for (int i = next + lane(); i < scratch.max_row_tiles; i += kWarp) scratch.row_tiles[i] = {-1, 0};
}

TLLM_INLINE void plan(const Call& call) {
  plan_decode(call);
  if (call.scratch.max_row_tiles) plan_prefill(call);
}

}  // namespace tllm::gpu
