// Decode: one query token against a piece of its context, and the merge of the pieces.
#pragma once

#include "common/parallel.h"
#include "kernels/nvfp4_kv/cpu/basis.h"
#include "kernels/nvfp4_kv/cpu/formats.h"

namespace tllm::TLLM_PATH {

// A running softmax for the query heads of one task, fed span by span from any format's Reader.
class Decoder {
 public:
  Decoder(const DecodeRows& rows, Softmax* softmax, float cap) : rows_(rows), softmax_(softmax), cap_(cap) {}

  template <class Reader>
  void read(Reader& reader, const Span& span, const Span& next) {
    reader.logits(span, next, logits_);
    Weighed weighed[kDecodeHeads];
    if constexpr (Reader::kApproximate) {
      for (int h = 0; h < rows_.count; ++h) weighed[h] = weigh<true>(span, h, reader.magnitudes());
      const float largest = max_magnitude(reader.magnitudes(), kSpanTokens);
      for (int h = 0; h < rows_.count; ++h) {
        const float error = reader.error_per_magnitude(h);
        weighed[h].error *= error * error;
        if (error * largest < kLargestLogitError && credit_after(h, weighed[h]) >= 0) continue;
        reader.refine(span, h, logits_);
        weighed[h] = weigh<false>(span, h, nullptr);
      }
    } else {
      for (int h = 0; h < rows_.count; ++h) weighed[h] = weigh<false>(span, h, nullptr);
    }
    for (int h = 0; h < rows_.count; ++h) commit(h, weighed[h]);
    reader.accumulate(span, next, weights_);
  }

 private:
  // Approximate logits may move the output by this much, relative RMS, in log2 units. Over that they are refined.
  static constexpr float kErrorBudget = 0.0068f * kLog2E;
  // Beyond this a weight is too wrong to tell whether it matters.
  static constexpr float kLargestLogitError = 0.5f;
  // A new top is set this far above the largest logit, so that the sums are rarely rescaled.
  static constexpr float kHeadroom = 2;

  struct Weighed {
    float top;
    float rescale;  // Brings the sums so far to the new top.
    float total, squares;
    float error;  // The sum of (weight * logit error)^2.
  };

  // Turns one head's logits into weights. It changes no state, so it can be repeated on better logits.
  template <bool kWithError>
  TLLM_INLINE Weighed weigh(const Span& span, int h, const float* magnitudes) {
    const float* logits = logits_.at[h];
    float* weights = weights_.at[h];
    if (cap_ > 0 || !span.whole()) {
      for (int j = 0; j < kSpanTokens; j += kLanes) {
        const Floats x = load(logits + j);
        store(weights + j, span.mask(j, cap_ > 0 ? soft_cap(x + splat(softmax_[h].offset), cap_) : x, -kInfinity));
      }
      logits = weights;
    }
    Floats tops = load(logits);
    TLLM_UNROLL
    for (int j = kLanes; j < kSpanTokens; j += kLanes) tops = max(tops, load(logits + j));
    float top = softmax_[h].top, rescale = 1;
    if (const float largest = maximum(tops); largest > top) {
      top = largest + kHeadroom;
      rescale = std::exp2(softmax_[h].top - top);
    }
    Floats total = splat(0), squares = splat(0), error = splat(0);
    for (int j = 0; j < kSpanTokens; j += kLanes) {
      const Floats weight = exp2(load(logits + j) - splat(top));
      store(weights + j, weight);
      total = total + weight;
      squares = fma(weight, weight, squares);
      if constexpr (kWithError) {
        const Floats moved = weight * load(magnitudes + j);
        error = fma(moved, moved, error);
      }
    }
    float sums[4];
    store_sums(sums, total, squares, error, error);
    return {top, rescale, sums[0], sums[1], sums[2]};
  }

  // Independent logit errors e move the output by sqrt(sum (weight * e)^2 / sum weight^2), relative to its
  // size. The credit is what the budget leaves of that numerator, and it never falls below 0.
  TLLM_INLINE float credit_after(int h, const Weighed& w) const {
    return credit_[h] * w.rescale * w.rescale + kErrorBudget * kErrorBudget * w.squares - w.error;
  }

  TLLM_INLINE void commit(int h, const Weighed& w) {
    credit_[h] = credit_after(h, w);
    softmax_[h].top = w.top;
    softmax_[h].total = softmax_[h].total * w.rescale + w.total;
    float* sums = rows_.sums + h * rows_.value_dim;
    if (w.rescale != 1) widen(sums, rows_.value_dim, sums, w.rescale);
  }

  DecodeRows rows_;
  Softmax* softmax_;
  float cap_;
  float credit_[kDecodeHeads] = {};
  SpanValues logits_ = {}, weights_;
};

// Reads the up to 36 exact keys as one span of float rows, gathered in `buffer`.
inline void read_exact(const AttentionCall& call, const QueryRows& task, const KeyRanges& keys, const DecodeRows& rows,
                       float* buffer, Decoder& decoder) {
  static_assert(kRingTokens <= kSpanTokens);
  float *key_rows = buffer, *value_rows = buffer + kSpanTokens * call.key_dim;
  int count = 0;
  for (const Range range : {keys.first, keys.recent}) {
    for (int j = range.begin; j < range.end; ++j, ++count) {
      const Fp16* exact = call.exact(task.sequence, task.kv_head, j);
      widen(exact, call.key_dim, key_rows + count * call.key_dim);
      widen(exact + call.key_dim, call.value_dim, value_rows + count * call.value_dim);
    }
  }
  if (count == 0) return;
  Span span;
  span.valid = {0, count};
  for (int t = 0; t < kSpanTiles; ++t) {
    span.tiles[t] = {reinterpret_cast<uint8_t*>(key_rows + t * kTileTokens * call.key_dim),
                     reinterpret_cast<uint8_t*>(value_rows + t * kTileTokens * call.value_dim)};
  }
  RowFormat<float>::Reader reader(rows, 1, 1);
  decoder.read(reader, span, span);
}

template <class Format>
void read_pages(const AttentionCall& call, const QueryRows& task, Range keys, const DecodeRows& rows, Decoder& decoder) {
  typename Format::Reader reader(rows, static_cast<float>(call.params.key.scale), static_cast<float>(call.params.value.scale));
  int start = keys.begin / kTileTokens * kTileTokens;
  for (Span span(call, task.sequence, task.kv_head, start, keys); start < keys.end;) {
    start += kSpanTokens;
    const Span next(call, task.sequence, task.kv_head, start, keys);
    decoder.read(reader, span, next);
    span = next;
  }
}

// Piece `split` of `splits`. Inner cuts fall between spans, and a piece may be empty.
inline Range split_range(Range keys, int split, int splits) {
  const int64_t start = keys.begin / kTileTokens * kTileTokens;
  const int64_t spans = (keys.end - start + kSpanTokens - 1) / kSpanTokens;
  const auto cut = [&](int i) { return static_cast<int>(start + spans * i / splits * kSpanTokens); };
  return {greater(keys.begin, cut(split)), lesser(keys.end, cut(split + 1))};
}

inline void decode(const AttentionCall& call, const DecodeTask& task) {
  const Sequence& s = call.params.sequences[task.queries.sequence];
  const int count = task.queries.rows.size(), both = call.key_dim + call.value_dim;
  // Work in this thread's own memory: the results of neighbouring tasks share cache lines.
  float* queries = task_scratch().take<float>((count + kSpanTokens) * both);
  const DecodeRows rows{queries, queries + count * call.key_dim, count, call.key_dim, call.value_dim};
  Softmax softmax[kDecodeHeads];
  load_queries(call, task.queries, queries, softmax);
  std::memset(rows.sums, 0, sizeof(float) * count * call.value_dim);

  Decoder decoder(rows, softmax, log2_cap(call.params));
  const KeyRanges keys = call.keys_of(s, s.past);
  // Exact keys go first. They usually hold most of the weight, which earns the credit to approximate the rest.
  if (task.split == 0) read_exact(call, task.queries, keys, rows, queries + count * both, decoder);
  if (const Range piece = split_range(keys.packed, task.split, task.splits); piece.size() > 0) {
    with_format(call.params.format, [&](auto format) { read_pages<decltype(format)>(call, task.queries, piece, rows, decoder); });
  }
  if (task.splits == 1) return store_outputs(call, task.queries, rows.sums, softmax);
  std::memcpy(task.softmax + task.split * count, softmax, sizeof(Softmax) * count);
  std::memcpy(task.sums + int64_t{task.split} * count * call.value_dim, rows.sums, sizeof(float) * count * call.value_dim);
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
