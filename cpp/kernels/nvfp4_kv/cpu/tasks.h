// The pieces that attention.cpp cuts a call into, and that each instruction set implements.
#pragma once

#include "kernels/nvfp4_kv/layout.h"

namespace tllm {

constexpr int kDecodeHeads = 8;    // Query heads in one decode task.
constexpr int kSparseHeads = 64;   // Query heads in one sparse task.
constexpr int kPrefillRows = 192;  // Pairs of a token and a query head in one prefill task.

// What all tasks of one call share.
struct AttentionCall : Layout {
  using Layout::Layout;

  // The new tokens as rows of the ring. They wait here until every query has read the ring's old rows.
  Fp16* staged = nullptr;
  // Such a row in floats, for a lone token that is staged by one task and written by a later one.
  float* unwritten = nullptr;

  TLLM_INLINE int query_dim() const { return key_dim + (params.latent ? value_dim : 0); }

  // One head's exact key and, after it, value.
  TLLM_INLINE const Fp16* exact(int sequence, int head, int position) const {
    const Sequence& s = params.sequences[sequence];
    const Fp16* row = position < s.past ? ring_row(sequence, position)
                                        : staged + int64_t{s.token_start + position - s.past} * exact_row;
    return row + head * (key_dim + value_dim);
  }
};

// New tokens of one KV head. A tile's new tokens are all in one task, so no two tasks write the same byte.
struct AppendTask {
  int kv_head, count;
  struct {
    int sequence, position;
  } tokens[kTileTokens];
  bool stages = true, writes = true;  // The exact copy, and the page.
};

// Row r of a sequence and KV head is its new token r / group, in the group's query head r % group.
struct QueryRows {
  int sequence, kv_head;
  Range rows;
};

// A softmax over some of a query's keys, in log2 units: weight = 2^(logit - top).
struct Softmax {
  float top, total;
  float offset;  // The key mean's share of each logit, where `top` leaves it out.
};

// One piece of the context of one query token. The exact keys count in the first.
struct DecodeTask {
  QueryRows queries;
  int split, splits;
  Softmax* softmax;  // [splits, rows]
  float* sums;       // [splits, rows, value_dim]
};

}  // namespace tllm
