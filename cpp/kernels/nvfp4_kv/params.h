// The arguments of one attention call. tensorrt_llm/_torch/kernels/attention.py checks and fills them.
#pragma once

#include "common/number_formats.h"

namespace tllm {

// tensorrt_llm/quantization/formats.py mirrors this.
enum class CacheFormat : int64_t { kFloat32, kBfloat16, kFloat16, kFp8, kFp8Dynamic, kNvfp4 };

// One row of the batch. A row without new tokens is padding: it reads and writes nothing.
struct Sequence {
  int32_t token_start;   // Where its new tokens begin in q, k, v and out.
  int32_t new_tokens;    // How many it appends, and how many queries it has.
  int32_t past;          // How many the cache held before this call.
  int32_t exact_first;   // How many of its first tokens the ring holds, or gets once they are appended.
  int32_t exact_recent;  // How many of the latest `past` tokens the ring holds.
};

// How keys, or values, are stored. Matrices are [kv_heads, padded dim, padded dim] and act on row vectors.
struct Side {
  int64_t dim;
  int64_t padded_dim;     // With zeros, to a multiple of 16.
  double scale;           // The layer's global scale, for FP8 and NVFP4.
  const float* mean;      // [kv_heads, padded dim], or null.
  const float* basis;     // stored = (x - mean) × basis, or null.
  const float* reader;    // For keys, query × reader meets the stored keys. For values, output × reader undoes basis.
  const float* feedback;  // As `quantize` in tensorrt_llm/quantization/nvfp4.py takes it, or null.
};

struct AttentionParams {
  // Rows of [heads * dim] elements of `dtype`, with a stride in elements. Without q, the call only appends.
  const void *q, *k, *v;
  void* out;
  DType dtype;
  int64_t tokens, q_stride, k_stride, v_stride;
  int64_t heads, kv_heads;

  uint8_t* pages;
  int64_t num_pages, page_stride, tokens_per_block;
  uint8_t* ring_pages;  // Of four rows each, for a pool that is not ours. If null, rings lie in `pages`.
  int64_t num_ring_pages;
  CacheFormat format;
  Side key, value;
  int64_t search_scales;
  // [kv_heads, num_segments, padded key dim] in the stored basis, or null. A page holds a key less its segment's mean.
  const Fp16* segment_means;
  int64_t num_segments;
  // [kv_heads, padded key dim + 1, padded key dim], or null: (a page's key, 1) × this is the query expected to read it.
  const float* query_map;

  const Sequence* sequences;
  const int32_t* block_table;  // [num_sequences, block_table_width]
  const int32_t* ring_table;   // [num_sequences, ring_table_width], or null where no token is read exactly.
  int64_t num_sequences, block_table_width, ring_table_width;
  int64_t ring_first, ring_recent;  // How many first and latest tokens a query reads from a full ring.
  // Rows of a ring beyond its exact tokens. So many rejected draft tokens overwrite no row that is still read.
  int64_t spare_ring_rows;

  double softmax_scale;
  double soft_cap;     // 0 for none.
  const float* sinks;  // [heads] logits that take a share of the softmax, or null.
  int64_t window;      // A query sees itself and the window - 1 tokens before; 0 for all of them.
  int64_t causal;      // If 0, a query also sees the later tokens of this call.
  int64_t splits;      // Pieces that decode cuts each context into; 0 lets the kernel choose.
  int64_t chunk;       // A query sees only the positions of its own chunk of this size; 0 for all of them.

  // Layers that share keys and values each pass the same k and v. The first writes the pages. Only the last updates the
  // ring, since they all need its old rows.
  int64_t writes_pages, updates_ring;

  // Only the CPU kernels take these.
  int64_t latent;         // If 1, each head's query has key.dim + value.dim channels, and meets the value too.
  const int32_t* chosen;  // [tokens, chosen_width]: the only positions that each query sees, or null. -1 is none.
  int64_t chosen_width;

  // Calls f(name, field) for every field, so that callers can fill the struct by name.
  template <class Function>
  void visit(Function&& f) {
    f("q", q), f("k", k), f("v", v), f("out", out), f("dtype", dtype), f("tokens", tokens);
    f("q_stride", q_stride), f("k_stride", k_stride), f("v_stride", v_stride);
    f("heads", heads), f("kv_heads", kv_heads);
    f("pages", pages), f("num_pages", num_pages), f("page_stride", page_stride);
    f("ring_pages", ring_pages), f("num_ring_pages", num_ring_pages);
    f("tokens_per_block", tokens_per_block), f("format", format), f("search_scales", search_scales);
    f("segment_means", segment_means), f("num_segments", num_segments), f("query_map", query_map);
    f("ring_first", ring_first), f("ring_recent", ring_recent);
    f("key_padded_dim", key.padded_dim), f("value_padded_dim", value.padded_dim);
    f("key_dim", key.dim), f("key_scale", key.scale), f("key_mean", key.mean), f("key_basis", key.basis);
    f("key_reader", key.reader), f("key_feedback", key.feedback);
    f("value_dim", value.dim), f("value_scale", value.scale), f("value_mean", value.mean);
    f("value_basis", value.basis), f("value_reader", value.reader), f("value_feedback", value.feedback);
    f("sequences", sequences), f("block_table", block_table), f("ring_table", ring_table);
    f("num_sequences", num_sequences), f("block_table_width", block_table_width);
    f("ring_table_width", ring_table_width), f("spare_ring_rows", spare_ring_rows);
    f("softmax_scale", softmax_scale), f("soft_cap", soft_cap);
    f("sinks", sinks), f("window", window), f("causal", causal), f("splits", splits), f("chunk", chunk);
    f("writes_pages", writes_pages), f("updates_ring", updates_ring), f("latent", latent), f("chosen", chosen);
    f("chosen_width", chosen_width);
  }
};

}  // namespace tllm
