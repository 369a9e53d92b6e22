// The softmax of one decode task's query heads, fed span by span from any format's Reader.
#pragma once

#include "kernels/nvfp4_kv/cpu/span.h"

namespace tllm::TLLM_PATH {

class RunningSoftmax {
 public:
  RunningSoftmax(const DecodeRows& rows, Softmax* softmax, float cap) : rows_(rows), softmax_(softmax), cap_(cap) {}

  // `mean`, if any, is what the span's keys lack.
  template <class Reader>
  void read(Reader& reader, const Span& span, const Span& next, const Fp16* mean) {
    find_shifts(mean);
    reader.logits(span, next, logits_);
    // Each stage runs for all heads in turn, so that one head's long chains of latency overlap the next one's.
    Weighed weighed[kDecodeHeads];
    for (int h = 0; h < rows_.count; ++h) find_top(span, h, weighed[h]);
    for (int h = 0; h < rows_.count; ++h) weigh(reader, h, weighed[h]);
    for (int h = 0; h < rows_.count; ++h) {
      if constexpr (Reader::kApproximate) {
        if (!within_budget(reader, h, weighed[h])) {
          reader.refine_logits(span, h, logits_);
          find_top(span, h, weighed[h]);
          weigh(reader, h, weighed[h]);
          weighed[h].error = 0;
          commit(h, weighed[h]);
          reader.accumulate_heaviest(span, h, weights_);
          continue;
        }
      }
      commit(h, weighed[h]);
    }
    reader.accumulate(span, next, weights_);
  }

  // For keys that all pieces of a context have read: each gets a share of their credit, and the first keeps their sums.
  void share(int piece, int pieces) {
    for (int h = 0; h < rows_.count; ++h) {
      credit_[h] /= static_cast<float>(pieces);
      if (piece > 0) softmax_[h].total = 0;
    }
    if (piece > 0) memset(rows_.sums, 0, sizeof(float) * rows_.count * rows_.value_dim);
  }

 private:
  // An approximate reader may move the output by this much, as relative RMS by its own estimate.
  // That estimate is cautious: the tests hold the true error under 1%.
  static constexpr float kErrorBudget = 0.0112f;
  // Beyond this a logit is too wrong to tell whether its weight matters.
  static constexpr float kLargestLogitError = 0.35f;
  // A new top is set this far above the largest logit, so that the sums are rarely rescaled.
  static constexpr float kHeadroom = 2;

  // One head's span. Finding it changes no state, so it can be done again on better logits.
  struct Weighed {
    const float* logits;   // Capped and masked.
    float largest, level;  // Like `logits`, they lack the shift. A weight is 2^(logit - level).
    float top;
    float rescale;                // Brings the sums so far to the new top.
    float total, squares, error;  // Of the weights. The error is squared, and in their units.
  };

  TLLM_INLINE void find_shifts(const Fp16* mean) {
    if (mean == nullptr) return static_cast<void>(memset(shifts_, 0, sizeof shifts_));
    const int dim = rows_.key_dim;
    for_chunks<4>(rows_.count, [&](auto count, int first) {
      constexpr int kCount = count;
      Floats totals[4] = {};
      for (int d = 0; d < dim; d += kLanes) {
        const Floats x = load(mean + d);
        TLLM_UNROLL
        for (int h = 0; h < kCount; ++h) totals[h] = fma(x, load(rows_.queries + (first + h) * dim + d), totals[h]);
      }
      store_sums(shifts_ + first, totals[0], totals[1], totals[2], totals[3]);
    });
    // The mean after the next lies two rows on.
    for (int d = 0; d < dim; d += kCacheLine / sizeof(Fp16)) prefetch(mean + 2 * dim + d);
  }

  TLLM_INLINE void find_top(const Span& span, int h, Weighed& w) {
    w.logits = logits_.at[h];
    if (cap_ > 0 || !span.whole()) {
      for (int j = 0; j < kSpanTokens; j += kLanes) {
        const Floats x = load(w.logits + j);
        store(&weights_.at[h][j],
              span.mask(j, cap_ > 0 ? soft_cap(x + splat(softmax_[h].offset + shifts_[h]), cap_) : x, -kInfinity));
      }
      w.logits = weights_.at[h];
    }
    Floats tops = load(w.logits);
    TLLM_UNROLL
    for (int j = kLanes; j < kSpanTokens; j += kLanes) tops = max(tops, load(w.logits + j));
    const float shift = cap_ > 0 ? 0 : shifts_[h];
    w.largest = maximum(tops), w.top = softmax_[h].top, w.level = w.top - shift, w.rescale = 1;
    if (w.largest > w.level) {
      w.level = w.largest + kHeadroom, w.top = greater(w.top, w.level + shift);
      w.rescale = std::exp2(softmax_[h].top - w.top);
    }
  }

  template <class Reader>
  TLLM_INLINE void weigh(const Reader& reader, int h, Weighed& w) {
    const Floats top = splat(w.level);
    const float* logits = w.logits;
    float* weights = weights_.at[h];
    TLLM_UNROLL
    for (int j = 0; j < kSpanTokens; j += kLanes) {
      store(weights + j, exp2<Reader::kApproximate>(load(logits + j) - top));
    }
    Floats total = splat(0), squares = splat(0), error = splat(0);
    for (int j = 0; j < kSpanTokens; j += kLanes) {
      const Floats weight = load(weights + j);
      total = total + weight;
      squares = fma(weight, weight, squares);
      if constexpr (Reader::kApproximate) {
        const Floats moved = weight * load(reader.magnitudes() + j);
        error = fma(moved, moved, error);
      }
    }
    if constexpr (Reader::kApproximate) {
      const Floats rounding = exp2<true>(splat(w.largest) - top) * splat(Reader::kWeightError);
      error =
          fma(error, splat(reader.logit_error(h) * reader.logit_error(h)), rounding * rounding * splat(1.0f / kLanes));
    }
    float sums[4];
    store_sums(sums, total, squares, error, error);
    w.total = sums[0], w.squares = sums[1], w.error = sums[2];
  }

  // Independent errors e in the weights move the output by sqrt(sum e^2 / sum weight^2), relative to its size. The
  // credit is what the budget leaves of that numerator, and it never falls below 0.
  TLLM_INLINE float credit_after(int h, const Weighed& w, float share = 1) const {
    return share * credit_[h] * w.rescale * w.rescale + kErrorBudget * kErrorBudget * w.squares - w.error;
  }

  template <class Reader>
  TLLM_INLINE bool within_budget(const Reader& reader, int h, const Weighed& w) const {
    // No span may spend much of the credit: refining one heavy span is cheaper than many light ones later.
    return credit_after(h, w, 0.125f) >= 0 && reader.logit_error(h) * reader.largest_magnitude() < kLargestLogitError;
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
  float shifts_[kDecodeHeads + 3];  // The segment mean's share of each head's logits. They are stored four at a time.
  SpanValues logits_ = {}, weights_;
};

}  // namespace tllm::TLLM_PATH
