// Decode: one query token against a piece of its context, and the merge of the pieces.
#pragma once

#include "common/parallel.h"
#include "kernels/nvfp4_kv/cpu/basis.h"
#include "kernels/nvfp4_kv/cpu/formats.h"
#include "kernels/nvfp4_kv/cpu/running_softmax.h"

namespace tllm::TLLM_PATH {

// Gathers up to a span of single tokens as float rows.
class FloatSpan {
 public:
  // `memory` has room for a span's keys and values.
  FloatSpan(const Layout& layout, float* memory)
      : keys_(memory),
        values_(memory + kSpanTokens * layout.key_dim),
        key_dim_(layout.key_dim),
        value_dim_(layout.value_dim) {}

  int size() const { return size_; }
  void clear() { size_ = 0; }

  // The next token's rows, which `advance` then counts.
  float* key() const { return keys_ + size_ * key_dim_; }
  float* value() const { return values_ + size_ * value_dim_; }
  void advance() { ++size_; }

  void add(const Fp16* exact) {
    widen(exact, key_dim_, key()), widen(exact + key_dim_, value_dim_, value());
    advance();
  }

  void read(const DecodeRows& rows, RunningSoftmax& running) const {
    Span span;
    for (int t = 0; t < kSpanTiles; ++t) {
      span.tiles[t] = {reinterpret_cast<uint8_t*>(keys_ + t * kTileTokens * key_dim_),
                       reinterpret_cast<uint8_t*>(values_ + t * kTileTokens * value_dim_)};
    }
    span.valid = {0, size_};
    RowFormat<float>::Reader reader(rows, 1, 1);
    running.read(reader, span, span, nullptr);
  }

 private:
  float *keys_, *values_;
  int key_dim_, value_dim_, size_ = 0;
};

inline void read_exact(const AttentionCall& call, const QueryRows& task, const KeyRanges& keys, const DecodeRows& rows,
                       RunningSoftmax& running) {
  static_assert(kSpanTokens <= kWorkspaceRows);
  FloatSpan span(call, rows.workspace);
  for (const Range range : {keys.first, keys.recent}) {
    for (int j = range.begin; j < range.end; ++j) {
      span.add(call.exact(task.sequence, task.kv_head, j));
      if (span.size() == kSpanTokens) span.read(rows, running), span.clear();
    }
  }
  if (span.size()) span.read(rows, running);
}

// Prefetches one line from each memory page that holds a head's tokens. A head's tiles are scattered, so nearly every
// one needs an address translation, and the core waits for those. Asked for together, they overlap.
inline void translate_ahead(const Layout& layout, const QueryRows& task, Range keys) {
  constexpr int kMemoryPage = 4096;
  const int page_tokens = layout.tiles_per_page * kTileTokens;
  for (int page = keys.begin / page_tokens; page * page_tokens < keys.end; ++page) {
    const uint8_t* start = layout.head_in_page(task.sequence, task.kv_head, page);
    for (int at = 0; at < layout.head_bytes; at += kMemoryPage) prefetch(start + at);
    prefetch(start + layout.head_bytes - 1);
  }
}

template <class Format>
void read_pages(const AttentionCall& call, const QueryRows& task, Range keys, const DecodeRows& rows,
                RunningSoftmax& running) {
  constexpr int kTranslatedTokens = 256;
  typename Format::Reader reader(rows, static_cast<float>(call.params.key.scale),
                                 static_cast<float>(call.params.value.scale));
  int start = span_start(keys.begin);
  int translated = keys.begin;
  for (Span span(call, task.sequence, task.kv_head, start, keys); start < keys.end;) {
    const Fp16* mean = call.segment_mean(task.kv_head, start);
    start += kSpanTokens;
    if (translated < lesser(start + kSpanTokens, keys.end)) {
      translate_ahead(call, task, {translated, lesser(translated + kTranslatedTokens, keys.end)});
      translated += kTranslatedTokens;
    }
    const Span next(call, task.sequence, task.kv_head, start, keys);
    running.read(reader, span, next, mean);
    span = next;
  }
}

// Piece `split` of `splits`. Inner cuts fall between spans, and a piece may be empty.
inline Range split_range(Range keys, int split, int splits) {
  const int64_t start = span_start(keys.begin);
  const int64_t spans = (keys.end - start + kSpanTokens - 1) / kSpanTokens;
  const auto cut = [&](int i) { return static_cast<int>(start + spans * i / splits * kSpanTokens); };
  return {greater(keys.begin, cut(split)), lesser(keys.end, cut(split + 1))};
}

// A task's first keys have no earlier span to prefetch them, so they are asked for before the queries are prepared.
inline void prefetch_start(const AttentionCall& call, const QueryRows& task, Range exact, Range packed) {
  const auto prefetch_all = [](const void* start, int bytes) {
    for (int at = 0; at < bytes; at += kCacheLine) prefetch(static_cast<const char*>(start) + at);
  };
  for (int j = exact.begin; j < exact.end; ++j) {
    prefetch_all(call.exact(task.sequence, task.kv_head, j), 2 * (call.key_dim + call.value_dim));
  }
  if (packed.size() == 0) return;
  if (const Fp16* means = call.segment_mean(task.kv_head, packed.begin)) prefetch_all(means, 4 * call.key_dim);
  for (const Layout::Tile tile : Span(call, task.sequence, task.kv_head, span_start(packed.begin), packed).tiles) {
    prefetch_all(tile.keys, call.key_tile_bytes), prefetch_all(tile.values, call.value_tile_bytes);
  }
}

inline void decode(const AttentionCall& call, const DecodeTask& task) {
  const Sequence& s = call.params.sequences[task.queries.sequence];
  const KeyRanges keys = call.keys_of(s, s.past);
  const Range piece = split_range(keys.packed, task.split, task.splits);
  prefetch_start(call, task.queries, keys.recent, piece);

  const int count = task.queries.rows.size(), both = call.key_dim + call.value_dim;
  // Work in this thread's own memory: the results of neighbouring tasks share cache lines.
  float* queries = task_scratch().take<float>((count + kWorkspaceRows) * both + count * call.value_dim);
  float *latent_queries = call.params.latent ? queries + count * call.key_dim : nullptr,
        *sums = queries + count * call.query_dim();
  const DecodeRows rows{queries, latent_queries, sums,          sums + count * call.value_dim,
                        count,   call.key_dim,   call.value_dim};
  Softmax softmax[kDecodeHeads];
  load_queries(call, task.queries, queries, softmax);
  memset(rows.sums, 0, sizeof(float) * count * call.value_dim);

  RunningSoftmax running(rows, softmax, call.log2_cap());
  // Exact keys go first. They usually hold most of the weight, which earns the credit to approximate the rest.
  read_exact(call, task.queries, keys, rows, running);
  if (task.splits > 1) running.share(task.split, task.splits);
  if (piece.size() > 0) {
    with_format(call.params.format,
                [&](auto format) { read_pages<decltype(format)>(call, task.queries, piece, rows, running); });
  }
  if (task.splits == 1) return store_outputs(call, task.queries, rows.sums, softmax);
  memcpy(task.softmax + task.split * count, softmax, sizeof(Softmax) * count);
  memcpy(task.sums + int64_t{task.split} * count * call.value_dim, rows.sums, sizeof(float) * count * call.value_dim);
}

// Adds all pieces into the first, by log-sum-exp, and writes the output.
inline void merge(const AttentionCall& call, const DecodeTask& task) {
  const int count = task.queries.rows.size(), dim = call.value_dim;
  for (int64_t i = count; i < int64_t{task.splits} * count; ++i) {
    Softmax& whole = task.softmax[i % count];
    const Softmax& piece = task.softmax[i];
    const float top = greater(whole.top, piece.top);
    const float keep = std::exp2(whole.top - top), add = std::exp2(piece.top - top);
    whole = {top, whole.total * keep + piece.total * add, whole.offset};
    float* sums = task.sums + i % count * dim;
    for (int d = 0; d < dim; d += kLanes) {
      store(sums + d, fma(load(task.sums + i * dim + d), splat(add), load(sums + d) * splat(keep)));
    }
  }
  store_outputs(call, task.queries, task.sums, task.softmax);
}

}  // namespace tllm::TLLM_PATH
