// Prefill: a block of query rows against their context, one span at a time.
//
// Queries lie across the lanes, so the softmax needs no horizontal operation and keys and values are only ever
// broadcast. A span is expanded to floats once, in this thread's scratch, for all the rows of the task.
#pragma once

#include "common/parallel.h"
#include "kernels/nvfp4_kv/cpu/basis.h"
#include "kernels/nvfp4_kv/cpu/formats.h"

namespace tllm::TLLM_PATH {

class Prefill {
 public:
  Prefill(const AttentionCall& call, const QueryRows& task)
      : call_(call), task_(task), count_(task.rows.size()), panels_((count_ + kPanelRows - 1) / kPanelRows) {
    const int rows = panels_ * kPanelRows, dim = call.query_dim(), both = dim + call.value_dim;
    queries_ = task_scratch().take<float>((rows + kSpanTokens) * both + rows * greater(dim, call.value_dim));
    sums_ = queries_ + rows * dim;
    keys_ = queries_ + rows * both;
    values_ = keys_ + kSpanTokens * call.key_dim;
    by_row_ = keys_ + kSpanTokens * both;
  }

  void run() {
    start();
    read_exact(&KeyRanges::first);
    with_format(call_.params.format, [&](auto format) { read_pages<decltype(format)>(); });
    read_exact(&KeyRanges::recent);
    finish();
  }

 private:
  static constexpr int kPanelVectors = 3;
  static constexpr int kPanelRows = kPanelVectors * kLanes;
  static constexpr int kTileRows = 4;  // With kPanelVectors, 12 accumulators.
  static_assert(kPrefillRows % kPanelRows == 0);

  // Row r of a [panel][dim][kPanelRows] buffer.
  static TLLM_INLINE float* in_panels(float* buffer, int r, int dim) {
    return buffer + r / kPanelRows * dim * kPanelRows + r % kPanelRows;
  }

  // Lanes past the last row repeat it, and are dropped at the end.
  void start() {
    const int dim = call_.key_dim, latent_dim = call_.query_dim() - dim;
    load_queries(call_, task_, by_row_, softmax_);
    for (int r = 0; r < panels_ * kPanelRows; ++r) {
      const int source = lesser(r, count_ - 1);
      float* query = in_panels(queries_, r, call_.query_dim());
      for (int d = 0; d < dim; ++d) query[d * kPanelRows] = by_row_[source * dim + d];
      for (int d = 0; d < latent_dim; ++d)
        query[(dim + d) * kPanelRows] = by_row_[count_ * dim + source * latent_dim + d];
      top_[r] = softmax_[source].top, total_[r] = softmax_[source].total, offset_[r] = softmax_[source].offset;
    }
    memset(sums_, 0, sizeof(float) * panels_ * kPanelRows * call_.value_dim);
  }

  void finish() {
    const int dim = call_.value_dim;
    for (int r = 0; r < count_; ++r) {
      const float* sums = in_panels(sums_, r, dim);
      for (int d = 0; d < dim; ++d) by_row_[r * dim + d] = sums[d * kPanelRows];
      softmax_[r].top = top_[r], softmax_[r].total = total_[r];
    }
    store_outputs(call_, task_, by_row_, softmax_);
  }

  // Notes each row's range of one kind of keys, and returns a range that covers them all.
  Range select(Range KeyRanges::* kind) {
    const Sequence& s = call_.params.sequences[task_.sequence];
    Range all{std::numeric_limits<int>::max(), 0};
    for (int r = 0; r < panels_ * kPanelRows; ++r) {
      const Range keys = call_.keys_of(s, s.past + (task_.rows.begin + lesser(r, count_ - 1)) / call_.group()).*kind;
      begin_[r] = static_cast<float>(keys.begin), end_[r] = static_cast<float>(keys.end);
      if (keys.size() > 0) all = {lesser(all.begin, keys.begin), greater(all.end, keys.end)};
    }
    return all.end > 0 ? all : Range{0, 0};
  }

  void read_exact(Range KeyRanges::* kind) {
    const Range keys = select(kind);
    for (int start = keys.begin; start < keys.end; start += kSpanTokens) {
      const int count = lesser(kSpanTokens, keys.end - start);
      for (int j = 0; j < count; ++j) {
        const Fp16* exact = call_.exact(task_.sequence, task_.kv_head, start + j);
        widen(exact, call_.key_dim, keys_ + j * call_.key_dim);
        widen(exact + call_.key_dim, call_.value_dim, values_ + j * call_.value_dim);
      }
      attend<false>(start, {0, count}, nullptr);
    }
  }

  template <class Format>
  void read_pages() {
    const Range keys = select(&KeyRanges::packed);
    const AttentionParams& p = call_.params;
    for (int start = span_start(keys.begin); start < keys.end; start += kSpanTokens) {
      const Span span(call_, task_.sequence, task_.kv_head, start, keys);
      for (int t = span.valid.begin / kTileTokens; t < span.used_tiles(); ++t) {
        const int at = t * kTileTokens;
        Format::expand_keys(span.tiles[t].keys, call_.key_dim, static_cast<float>(p.key.scale),
                            keys_ + at * call_.key_dim);
        Format::expand_values(span.tiles[t].values, call_.value_dim, static_cast<float>(p.value.scale),
                              values_ + at * call_.value_dim);
      }
      float mean[kMaxHeadDim];
      if (p.segment_means) widen(call_.segment_mean(task_.kv_head, start), call_.key_dim, mean);
      attend<Format::kKeysByChannel>(start, span.valid, p.segment_means ? mean : nullptr);
    }
  }

  // Reads the expanded tokens `valid`, of which token 0 is at position `start`. Their keys lack `mean`, if any.
  template <bool kKeysByChannel>
  void attend(int start, Range valid, const float* mean) {
    for (int row = 0; row < count_; row += kPanelRows) {
      // Both ends of a range only rise from row to row, so the panel's first and last rows bound them.
      const int last = row + kPanelRows - 1;
      const auto in_span = [&](float position) { return static_cast<int>(position) - start; };
      const Range seen{greater(valid.begin, in_span(begin_[row])), lesser(valid.end, in_span(end_[last]))};
      if (seen.size() == 0) continue;
      compute_logits<kKeysByChannel>(row, seen, mean);
      const bool masked = in_span(begin_[last]) > seen.begin || in_span(end_[row]) < seen.end;
      if (masked || call_.params.soft_cap > 0) cap_and_mask(row, start, seen);
      weigh_and_accumulate(row, seen);
    }
  }

  template <bool kKeysByChannel>
  TLLM_INLINE void compute_logits(int row, Range seen, const float* mean) {
    const int64_t dim = call_.key_dim;
    const float* queries = queries_ + row * call_.query_dim();
    Floats shifts[kPanelVectors] = {};
    for (int64_t d = 0; mean && d < dim; ++d) {
      TLLM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        shifts[v] = fma(splat(mean[d]), load(queries + d * kPanelRows + v * kLanes), shifts[v]);
      }
    }
    for (int j = seen.begin / kTileRows * kTileRows; j < seen.end; j += kTileRows) {
      const float* keys = keys_ + (kKeysByChannel ? j / kTileTokens * kTileTokens * dim + j % kTileTokens : j * dim);
      outer_products<kTileRows, kPanelVectors>(
          call_.key_dim, [&](int, int v) { return shifts[v]; },
          [&](int r, int64_t d) { return keys[kKeysByChannel ? d * kTileTokens + r : r * dim + d]; },
          [&](int64_t d, int v) { return load(queries + d * kPanelRows + v * kLanes); },
          [&](int r, int v, Floats x) { store(&logits_[j + r][v * kLanes], x); });
    }
    if (call_.params.latent) add_latent_logits(queries + dim * kPanelRows, seen);
  }

  // A few channels at a time, so that their queries stay in the L1 cache.
  void add_latent_logits(const float* queries, Range seen) {
    constexpr int kChannels = 64;
    const int64_t dim = call_.value_dim;
    for (int first = 0; first < dim; first += kChannels) {
      for (int j = seen.begin / kTileRows * kTileRows; j < seen.end; j += kTileRows) {
        const float *values = values_ + j * dim + first, *some = queries + first * kPanelRows;
        outer_products<kTileRows, kPanelVectors>(
            lesser(kChannels, call_.value_dim - first), [&](int r, int v) { return load(&logits_[j + r][v * kLanes]); },
            [&](int r, int64_t d) { return values[r * dim + d]; },
            [&](int64_t d, int v) { return load(some + d * kPanelRows + v * kLanes); },
            [&](int r, int v, Floats x) { store(&logits_[j + r][v * kLanes], x); });
      }
    }
  }

  void cap_and_mask(int row, int start, Range seen) {
    const float cap = call_.log2_cap();
    for (int j = seen.begin; j < seen.end; ++j) {
      const Floats position = splat(static_cast<float>(start + j));
      for (int r = 0; r < kPanelRows; r += kLanes) {
        Floats x = load(&logits_[j][r]);
        if (cap > 0) x = soft_cap(x + load(offset_ + row + r), cap);
        store(&logits_[j][r],
              select_range(position, load(begin_ + row + r), load(end_ + row + r), x, splat(-kInfinity)));
      }
    }
  }

  void weigh_and_accumulate(int row, Range seen) {
    Floats top[kPanelVectors], total[kPanelVectors], rescale[kPanelVectors];
    TLLM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) top[v] = load(top_ + row + v * kLanes), total[v] = splat(0);
    for (int j = seen.begin; j < seen.end; ++j) {
      TLLM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) top[v] = max(top[v], load(&logits_[j][v * kLanes]));
    }
    for (int j = seen.begin; j < seen.end; ++j) {
      TLLM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats weight = exp2(load(&logits_[j][v * kLanes]) - top[v]);
        store(&logits_[j][v * kLanes], weight);
        total[v] = total[v] + weight;
      }
    }
    TLLM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int r = row + v * kLanes;
      rescale[v] = exp2(load(top_ + r) - top[v]);
      store(top_ + r, top[v]);
      store(total_ + r, fma(load(total_ + r), rescale[v], total[v]));
    }

    const int64_t dim = call_.value_dim;
    for (int d = 0; d < dim; d += kTileRows) {
      float* sums = sums_ + row * dim + d * kPanelRows;
      const float* values = values_ + seen.begin * dim + d;
      outer_products<kTileRows, kPanelVectors>(
          seen.size(), [&](int r, int v) { return load(sums + r * kPanelRows + v * kLanes) * rescale[v]; },
          [&](int r, int64_t j) { return values[j * dim + r]; },
          [&](int64_t j, int v) { return load(&logits_[seen.begin + j][v * kLanes]); },
          [&](int r, int v, Floats x) { store(sums + r * kPanelRows + v * kLanes, x); });
    }
  }

  const AttentionCall& call_;
  const QueryRows task_;
  const int count_, panels_;
  float *queries_, *sums_;  // [panel][dim][kPanelRows]
  float *keys_, *values_;   // The expanded span.
  float* by_row_;           // [count][dim]: the queries before they are in panels, and the sums after.
  Softmax softmax_[kPrefillRows];
  alignas(kCacheLine) float top_[kPrefillRows], total_[kPrefillRows], offset_[kPrefillRows];
  alignas(kCacheLine) float begin_[kPrefillRows], end_[kPrefillRows];
  alignas(kCacheLine) float logits_[kSpanTokens][kPanelRows];  // Of one panel; they become its weights.
};

inline void prefill(const AttentionCall& call, const QueryRows& task) { Prefill(call, task).run(); }

}  // namespace tllm::TLLM_PATH
