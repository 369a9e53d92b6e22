// The first launch of a call. Its blocks store the new keys and values, prepare the queries, and plan the others.
#pragma once

#include "kernels/nvfp4_kv/cuda/formats.h"
#include "kernels/nvfp4_kv/cuda/plan.h"

namespace tllm::gpu {

struct alignas(8) TokenPlace {
  int sequence;  // Negative if the token is padding.
  int position;
};

// Shared memory: the rows as they come, the rows in the stored basis, where each goes, and the format's scratch.
struct AppendMemory {
  static constexpr int kInput = 0, kStored = HeadRows::kBytes, kSlots = 2 * HeadRows::kBytes;
  static constexpr int kPlaces = kSlots + kRows * sizeof(Slot), kScratch = kPlaces + kRows * sizeof(TokenPlace);
  static constexpr int kBytes = kScratch + Format::kScratchBytes;
};

// Each half warp passes its row's first element, or a negative one for none. Leaves (row - mean) × matrix in kStored.
TLLM_INLINE void load_rows(DType dtype, const void* tensor, int64_t first, const Side& side, const float* mean,
                           const float* matrix) {
  const HeadRows input{AppendMemory::kInput}, stored{AppendMemory::kStored};
  const int dim = static_cast<int>(side.dim), padded = static_cast<int>(side.padded_dim);
  prefetch_matrix<kAppendThreads>(matrix, padded);
  with_dtype(dtype, [&](auto type) {
    decltype(type) x[kBlocks];
    TLLM_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const int d = b * kBlockChannels + own_channel();
      x[b] = first >= 0 && d < dim ? static_cast<const decltype(type)*>(tensor)[first + d] : decltype(type){};
    }
    TLLM_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      const int d = b * kBlockChannels + own_channel();
      input.set(own_row(), d, mean && d < padded ? to_float(x[b]) - mean[d] : to_float(x[b]));
    }
  });
  sync_block();
  for (int block = warp_index(); block < padded / kBlockChannels; block += kAppendWarps) {
    change_basis(input, matrix, padded, block).store(stored, block);
  }
  sync_block();
}

// Finds the sequence of each of 16 input tokens, and returns that of this thread's row.
TLLM_INLINE TokenPlace locate(const Call& call, int first_token) {
  const auto place = [](int row) { return AppendMemory::kPlaces + row * static_cast<int>(sizeof(TokenPlace)); };
  if (thread_index() < kRows) store_shared(place(thread_index()), TokenPlace{-1, 0});
  sync_block();
  for (int i = thread_index(); i < call.params.num_sequences; i += kAppendThreads) {
    const Sequence s = call.params.sequences[i];
    const int end = lesser(s.token_start + s.new_tokens, first_token + kRows);
    for (int token = greater(s.token_start, first_token); token < end; ++token) {
      store_shared(place(token - first_token), TokenPlace{i, s.past + token - s.token_start});
    }
  }
  sync_block();
  return load_shared<TokenPlace>(place(own_row()));
}

// The ring is updated before the queries read it, so a row that they still need moves to scratch.
TLLM_INLINE void keep_exact(const Call& call, TokenPlace place, int offset, HeadRows x, int dim) {
  const Sequence s = call.params.sequences[place.sequence];
  Fp16* staged = call.staged_row(s, place.position) + offset;
  Fp16* ring = nullptr;
  if (call.params.updates_ring && call.stays_exact(place.position, s.past + s.new_tokens))
    ring = call.ring_row(place.sequence, place.position) + offset;
  const bool displaces = ring && s.new_tokens > 1 && place.position >= call.first_rows() + call.recent_rows();
  for (int d = own_channel(); d < dim; d += kBlockChannels) {
    const Fp16 exact = from_float<Fp16>(x.get(own_row(), d));
    staged[d] = exact;
    if (displaces) call.displaced_by(s, place.position)[offset + d] = ring[d];
    if (ring) ring[d] = exact;
  }
}

// Tokens of no sequence are padding. Their output is zero, so that it cannot put NaN into later layers.
TLLM_INLINE void zero_output(const Call& call, int token, int kv_head) {
  const int64_t width = call.group() * call.params.value.dim;
  with_dtype(call.params.dtype, [&](auto type) {
    auto* out = static_cast<decltype(type)*>(call.params.out) + (token * call.params.kv_heads + kv_head) * width;
    for (int i = own_channel(); i < width; i += kBlockChannels) out[i] = {};
  });
}

TLLM_INLINE void append_rows(const Call& call, int first_token, int kv_head, bool are_keys) {
  const AttentionParams& p = call.params;
  const Side& side = are_keys ? p.key : p.value;
  const int dim = static_cast<int>(side.padded_dim), token = first_token + own_row();
  const NewRows rows{{AppendMemory::kStored},
                     AppendMemory::kSlots,
                     {AppendMemory::kInput},
                     AppendMemory::kScratch,
                     dim,
                     are_keys ? call.key_scale() : call.value_scale(),
                     are_keys,
                     p.search_scales != 0,
                     kFormat == CacheFormat::kNvfp4 ? of_head(side.feedback, kv_head, dim * dim) : nullptr,
                     kFormat == CacheFormat::kNvfp4 && are_keys ? call.query_map(kv_head) : nullptr};
  prefetch_matrix<kAppendThreads>(rows.feedback, dim);
  prefetch_matrix<kAppendThreads>(rows.query_map, dim);

  const TokenPlace place = locate(call, first_token);
  const bool real = place.sequence >= 0;
  if (own_channel() == 0) {
    const Layout::Tile tile = real ? call.tile(place.sequence, kv_head, place.position / kTileTokens) : Layout::Tile{};
    const Sequence s = real ? p.sequences[place.sequence] : Sequence{};
    const Slot slot{are_keys ? tile.keys : tile.values, place.position % kTileTokens,
                    place.position + 1 == s.past + s.new_tokens};
    store_shared(rows.slots + own_row() * sizeof(Slot), slot);
  }
  if (!real && !are_keys && p.out && token < p.tokens) zero_output(call, token, kv_head);

  const int64_t first = token * (are_keys ? p.k_stride : p.v_stride) + kv_head * side.dim;
  load_rows(p.dtype, are_keys ? p.k : p.v, real ? first : -1, side, of_head(side.mean, kv_head, dim),
            of_head(side.basis, kv_head, dim * dim));
  mark_overflow(rows.x, dim, call.overflow());
  if (kMayHaveRing && real && p.ring_table) {
    keep_exact(call, place, kv_head * (call.key_dim + call.value_dim) + (are_keys ? 0 : call.key_dim), rows.x, dim);
  }
  if (!p.writes_pages) return;
  if (kMayHaveRing && are_keys && p.segment_means) {
    const Fp16* mean = call.segment_mean(kv_head, place.position);
    for (int d = own_channel(); d < dim; d += kBlockChannels) {
      rows.x.set(own_row(), d, rows.x.get(own_row(), d) - to_float(mean[d]));
    }
    sync_warp();
  }
  Format::write(rows);
}

// Moves 16 rows of a KV head's queries into the stored basis, and scales each by a power of two to suit 16 bits.
TLLM_INLINE void prepare_queries(const Call& call, int first_row, int kv_head) {
  const AttentionParams& p = call.params;
  const HeadRows input{AppendMemory::kInput}, stored{AppendMemory::kStored};
  const int dim = call.key_dim, group = call.group(), row = first_row + own_row(), token = row / group;
  const int64_t first = token * p.q_stride + (kv_head * group + row % group) * p.key.dim;
  load_rows(p.dtype, p.q, token < p.tokens ? first : -1, p.key, nullptr, of_head(p.key.reader, kv_head, dim * dim));

  const float* mean = of_head(p.key.mean, kv_head, dim);
  float offset = 0;
  for (int d = own_channel(); mean && d < dim; d += kBlockChannels)
    offset = fmaf(input.get(own_row(), d), mean[d], offset);
  offset = sum_lanes<1, kBlockChannels>(offset);
  const float amax = clamp(largest_in_row(stored, dim), 0x1p-100f, 0x1p100f);
  const float size = bit_cast<float>(bit_cast<uint32_t>(amax) & 0x7F800000u), inverse = 1 / size;
  if (token >= p.tokens) return;

  const int64_t index = call.query_row(kv_head, 0) + row;
  for (int d = 2 * own_channel(); d < kDim; d += 2 * kBlockChannels) {
    const Floats<2> x = d < dim ? load_shared<Floats<2>>(stored.at(own_row(), d)) : Floats<2>{};
    *reinterpret_cast<uint32_t*>(call.scratch.queries + index * kDim + d) =
        make_pair(Format::Element{}, x[0] * inverse, x[1] * inverse);
  }
  const float scale = static_cast<float>(p.softmax_scale) * kLog2E;
  if (own_channel() == 0) call.scratch.query_scales[index] = {size * scale, offset * scale};
}

// Block 0 plans. Then come [token tiles][keys, values][kv_heads], and [query row tiles][kv_heads] if there are queries.
TLLM_INLINE void append(const Call& call) {
  if (block_index() == 0) {
    if (call.params.q && warp_index() == 0) plan(call);
    return;
  }
  const int kv_head = (block_index() - 1) % call.kv_heads(), tile = (block_index() - 1) / call.kv_heads();
  const int cache_tiles = 2 * ceil_div(static_cast<int>(call.params.tokens), kRows);
  if (tile < cache_tiles) {
    append_rows(call, tile / 2 * kRows, kv_head, tile % 2 == 0);
  } else {
    prepare_queries(call, (tile - cache_tiles) * kRows, kv_head);
  }
}

}  // namespace tllm::gpu
