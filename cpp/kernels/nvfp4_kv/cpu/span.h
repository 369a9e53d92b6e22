// The unit that decode and prefill walk a context in: a few tiles that need not be neighbours in memory.
#pragma once

#include "common/products.h"
#include "kernels/nvfp4_kv/cpu/tasks.h"

namespace tllm::TLLM_PATH {

constexpr int kSpanTiles = 4;
constexpr int kSpanTokens = kSpanTiles * kTileTokens;

static_assert(kSpanTokens == kSegmentTokens, "a span's keys share one mean");

constexpr int span_start(int position) { return position / kSpanTokens * kSpanTokens; }

struct Span {
  // Tiles without a valid token repeat the nearest tile, so they can be read but mean nothing.
  Layout::Tile tiles[kSpanTiles];
  Range valid;  // Counted from the first tile's start. Other slots may hold any bytes.

  Span() = default;

  // The span from position `start`, a multiple of its length, cut to `keys`, which must not be empty.
  TLLM_INLINE Span(const Layout& layout, int sequence, int head, int start, Range keys)
      : valid{greater(keys.begin - start, 0), lesser(keys.end - start, kSpanTokens)} {
    const int first = keys.begin / kTileTokens, last = (keys.end - 1) / kTileTokens;
    for (int t = 0; t < kSpanTiles; ++t) {
      tiles[t] = layout.tile(sequence, head, clamp(start / kTileTokens + t, first, last));
    }
  }

  TLLM_INLINE bool whole() const { return valid.begin == 0 && valid.end == kSpanTokens; }
  TLLM_INLINE int used_tiles() const { return (valid.end + kTileTokens - 1) / kTileTokens; }

  // x, which belongs to tokens `token` and up, with `other` for those that are not valid.
  TLLM_INLINE Floats mask(int token, Floats x, float other) const {
    return select_range(ramp(token), splat(static_cast<float>(valid.begin)), splat(static_cast<float>(valid.end)), x,
                        splat(other));
  }
};

// One value for each query head of a decode task and each token of a span.
struct alignas(kCacheLine) SpanValues {
  float at[kDecodeHeads][kSpanTokens];
};

constexpr int kWorkspaceRows = 128;

// The queries of a decode task as a format's reader gets them, and where it adds up the weighted values.
struct DecodeRows {
  const float* queries;         // [count, key_dim]
  const float* latent_queries;  // [count, value_dim], which meet the values. Null but in latent attention.
  float* sums;                  // [count, value_dim]
  float* workspace;             // [kWorkspaceRows, key_dim + value_dim], for one reader at a time.
  int count, key_dim, value_dim;
};

// A token's place among one head's keys or values.
struct Slot {
  uint8_t* tile;
  int token;
};

// Up to 16 of one head's keys or values, on their way into a format.
struct Rows {
  float* x;  // [count, dim]. Writing them may change them.
  const Slot* slots;
  int count, dim;
  float scale;
  bool search;
  const float* feedback;   // [dim, dim], or null.
  const float* query_map;  // [dim + 1, dim], or null. It needs `search` and `feedback`.
  float* spare;            // [2, count, dim]
};

}  // namespace tllm::TLLM_PATH
