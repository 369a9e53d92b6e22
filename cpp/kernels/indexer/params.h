// The arguments of sparse attention's indexer. indexer.py in tensorrt_llm/_torch/kernels/reference defines it, and the
// one in kernels/cpu checks and fills this struct.
#pragma once

#include "kernels/nvfp4_kv/params.h"

namespace tllm {

struct IndexParams {
  const float* x;   // [tokens, heads * dim + dim + heads]: the queries, the key and the heads' weights.
  int32_t* chosen;  // [tokens, width]
  int64_t tokens, heads, dim, width;
  int64_t ratio;   // Tokens that share an entry. The last one's key is the entry's.
  int64_t budget;  // Entries that a token chooses.

  uint8_t* pages;  // The indexer's part of each: rows of `dim` elements, which in kFp8Dynamic end with a float scale.
  int64_t num_pages, page_stride, row_bytes;
  int64_t page_entries;  // A multiple of 4.
  CacheFormat format;    // Not kFp8 or kNvfp4.
  const Sequence* sequences;
  const int32_t* block_table;
  int64_t num_sequences, block_table_width;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("chosen", chosen), f("tokens", tokens), f("heads", heads), f("dim", dim), f("width", width);
    f("ratio", ratio), f("budget", budget), f("pages", pages), f("num_pages", num_pages);
    f("page_stride", page_stride), f("row_bytes", row_bytes), f("page_entries", page_entries), f("format", format);
    f("sequences", sequences), f("block_table", block_table), f("num_sequences", num_sequences);
    f("block_table_width", block_table_width);
  }

  TLLM_INLINE const float* inputs(int64_t token) const { return x + token * ((heads + 1) * dim + heads); }
  TLLM_INLINE uint8_t* row(int64_t sequence, int64_t entry) const {
    return pages + block_table[sequence * block_table_width + entry / page_entries] * page_stride +
           entry % page_entries * row_bytes;
  }
};

// One token's scores of the entries [begin, end), where `begin` is a multiple of 4.
struct ScoreTask {
  int64_t sequence, token, begin, end;
  float* scores;  // By entry, with room up to the next multiple of 4.
};

}  // namespace tllm
