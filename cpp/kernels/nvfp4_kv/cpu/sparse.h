// Sparse attention: one token's query heads against the keys that an indexer has chosen for it.
#pragma once

#include "kernels/nvfp4_kv/cpu/decode.h"

namespace tllm::TLLM_PATH {

template <class Format>
TLLM_INLINE void expand_token(const AttentionCall& call, const QueryRows& task, int position, float* key,
                              float* value) {
  const Layout::Tile tile = call.tile(task.sequence, task.kv_head, position / kTileTokens);
  const int token = position % kTileTokens;
  Format::expand_key({tile.keys, token}, call.key_dim, static_cast<float>(call.params.key.scale), key);
  Format::expand_value({tile.values, token}, call.value_dim, static_cast<float>(call.params.value.scale), value);
  const Fp16* mean = call.segment_mean(task.kv_head, position);
  for (int d = 0; mean && d < call.key_dim; d += kLanes) store(key + d, load(key + d) + load(mean + d));
}

// Chosen tokens are scattered, so they are expanded one by one, a span's worth at a time for all the task's heads.
inline void attend_chosen(const AttentionCall& call, const QueryRows& task) {
  const AttentionParams& p = call.params;
  const Sequence& s = p.sequences[task.sequence];
  const int token = task.rows.begin / call.group(), count = task.rows.size(), query_dim = call.query_dim();
  const KeyRanges keys = call.keys_of(s, s.past + token);
  float* queries = task_scratch().take<float>((count + kSpanTokens) * (query_dim + call.value_dim));
  float *sums = queries + count * query_dim, *latent_queries = p.latent ? queries + count * call.key_dim : nullptr;
  Softmax softmax[kSparseHeads];
  load_queries(call, task, queries, softmax);
  memset(sums, 0, sizeof(float) * count * call.value_dim);

  FloatSpan span(call, sums + count * call.value_dim);
  const auto read = [&] {
    for (int h = 0; h < count; h += kDecodeHeads) {
      const DecodeRows rows{queries + h * call.key_dim,
                            p.latent ? latent_queries + h * call.value_dim : nullptr,
                            sums + h * call.value_dim,
                            nullptr,
                            lesser(kDecodeHeads, count - h),
                            call.key_dim,
                            call.value_dim};
      RunningSoftmax running(rows, softmax + h, call.log2_cap());
      span.read(rows, running);
    }
    span.clear();
  };
  const int32_t* chosen = p.chosen + (s.token_start + token) * p.chosen_width;
  for (int i = 0; i < p.chosen_width; ++i) {
    const int j = chosen[i];
    if (keys.packed.has(j)) {
      with_format(p.format,
                  [&](auto format) { expand_token<decltype(format)>(call, task, j, span.key(), span.value()); });
      span.advance();
    } else if (keys.first.has(j) || keys.recent.has(j)) {
      span.add(call.exact(task.sequence, task.kv_head, j));
    }
    if (span.size() == kSpanTokens) read();
  }
  if (span.size()) read();
  store_outputs(call, task, sums, softmax);
}

}  // namespace tllm::TLLM_PATH
