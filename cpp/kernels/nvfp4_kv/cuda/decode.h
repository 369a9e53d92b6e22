// Decode: one warp streams one piece of a context for up to eight query heads. It shares nothing with other warps.
//
// Tokens and channels lie on the tensor cores' 16 rows and the heads on their 8 columns, so a lane has the logits and
// sums of heads 2t and 2t + 1.
#pragma once

#include "kernels/nvfp4_kv/cuda/formats.h"
#include "kernels/nvfp4_kv/cuda/softmax.h"

namespace tllm::gpu {

constexpr int kDecodeHeads = 8;

struct DecodeMemory {
  static constexpr int kStages = 2;
  using Span = Format::Span<Format::kDecodeTiles>;
  using Source = PagedSource<Format::kDecodeTiles>;
  using ExactSpan = WideSpan<Fp16, 1>;  // One stage of it.
  static constexpr int kList = kStages * Span::kBytes, kSpare = kList + Source::kListBytes;
  static constexpr int kListedSegments = 16, kSegmentBytes = 4 * sizeof(Floats<4>),
                       kShifts = kSpare + Span::kSpareBytes;
  static constexpr int kBytes =
      greater(kShifts + kListedSegments * kSegmentBytes, kMayHaveRing ? ExactSpan::kBytes : 0);
};

template <class Span, bool kCapped>
class DecodeWarp {
 public:
  // The heads are `heads` of the KV head's group. Columns beyond them repeat the last.
  TLLM_INLINE DecodeWarp(const Call& call, int token, int kv_head, Range heads)
      : call_(call), kv_head_(kv_head), heads_(heads) {
    const auto row = [&](int column) {
      return call.query_row(kv_head, token) + lesser(heads.begin + column, heads.end - 1);
    };
    const uint16_t* query = call.scratch.queries + row(lane_row()) * kDim;
    TLLM_UNROLL
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int step = i / 2, low = Span::key_channel(step, i % 2 * 2), high = Span::key_channel(step, i % 2 * 2 + 1);
      query_[step][i % 2] = query[low] | uint32_t{query[high]} << 16;
    }
    TLLM_UNROLL
    for (int c = 0; c < 2; ++c) {
      scales_[c] = call.scratch.query_scales[row(2 * lane_column() + c)];
      scales_[c].factor *= Span::key_unit(call);
    }
  }

  template <int kStages, class Source>
  TLLM_INLINE void attend(const Source& source, int piece) {
    stream<Span, kStages, kWarp>(
        source, 0,
        [&]([[maybe_unused]] int index) {
          if constexpr (Source::kLacksMeans)
            list_shifts({source.position(index, 0), source.position(index + Source::kSpansPerLookup, 0)});
        },
        [&](int index, Span span) { add_span(source, index, span); });
    const float unit = Span::value_unit(call_);
    TLLM_UNROLL
    for (int c = 0; c < 2; ++c) {
      softmax_[c].total = sum_lanes<4, kWarp>(softmax_[c].total);
      const int head = heads_.begin + 2 * lane_column() + c;
      if (head >= heads_.end) continue;
      const int64_t row = piece * call_.params.heads + kv_head_ * call_.group() + head;
      if (lane_row() == 0) call_.scratch.partial_softmax[row] = softmax_[c];
      float* sums = call_.scratch.partial_sums + row * kDim;
      TLLM_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        sums[i / 2 * kBlockChannels + Span::value_channel(i % 2)] = sums_[i / 2][i % 2 * 2 + c] * unit;
      }
    }
  }

 private:
  static TLLM_INLINE int shifts_at(uint32_t segment) {
    return DecodeMemory::kShifts + segment % DecodeMemory::kListedSegments * DecodeMemory::kSegmentBytes +
           lane_column() * sizeof(Floats<4>);
  }

  // Multiplies the queries by the means of the segments that positions `keys` lie in, eight at a time. The results are
  // listed as the fragments that the keys' products then start from.
  TLLM_INLINE void list_shifts(Range keys) const {
    TLLM_ROLLED
    for (int first = keys.begin & -kSegmentTokens; first < keys.end; first += 8 * kSegmentTokens) {
      const uint32_t position = first + (fresh_thread_index() >> 2) * kSegmentTokens;
      Floats<4> products = {};
      if (const Fp16* mean = call_.segment_mean(kv_head_, position)) {
        TLLM_UNROLL
        for (int step = 0; step < kBlocks; ++step) {
          Words<4> rows = {};
          TLLM_UNROLL
          for (int i = 0; i < 4; i += 2) {
            const int low = Span::key_channel(step, i), high = Span::key_channel(step, i + 1);
            if (low < call_.key_dim) rows[i] = mean[low].bits | uint32_t{mean[high].bits} << 16;
          }
          mma(Fp16{}, products, rows, query_[step][0], query_[step][1]);
        }
      }
      const float unit = fast_inverse(Span::key_unit(call_)), even = products[0] * unit, odd = products[1] * unit;
      store_shared(shifts_at(position / kSegmentTokens), Floats<4>{{even, odd, even, odd}});
    }
  }

  template <class Source>
  TLLM_INLINE void add_span(const Source& source, int index, Span span) {
    constexpr int kMatrices = Source::kSpanTokens / 8;
    Floats<4> shifts = {}, products[kMatrices / 2] = {};
    if constexpr (Source::kLacksMeans) {
      shifts = load_shared<Floats<4>>(shifts_at(static_cast<uint32_t>(source.position(index, 0)) / kSegmentTokens));
    }
    TLLM_UNROLL
    for (int i = 0; i < (Span::kTokenScales ? 0 : kMatrices / 2); ++i) products[i] = shifts;
    span.multiply_keys(query_, products);

    float logits[kMatrices][2], value_scales[kMatrices], largest[2];
    TLLM_UNROLL
    for (int m = 0; m < kMatrices; ++m) {
      const bool visible = source.holds(index, Span::token(m));
      float key_scale = 1, exponent = 0;
      if constexpr (Span::kTokenScales) {
        key_scale = span.key_scale(Span::token(m));
        value_scales[m] = visible ? span.value_scale(Span::token(m)) : 0;
        exponent = exponent_of_scale(value_scales[m]);
      }
      TLLM_UNROLL
      for (int c = 0; c < 2; ++c) {
        const float product = products[m / 2][m % 2 * 2 + c];
        if constexpr (kCapped || Span::kTokenScales) {
          float logit = (Span::kTokenScales ? fmaf(product, key_scale, shifts[c]) : product) * scales_[c].factor;
          if (kCapped) logit = soft_capped(logit + scales_[c].offset, call_.log2_cap());
          logits[m][c] = visible ? logit : hidden_logit();
        } else {  // Stale bytes give a finite product, so both heads can share one choice.
          logits[m][c] = fmaf(product, scales_[c].factor, visible ? 0 : hidden_logit());
        }
        const float size = Span::kTokenScales ? logits[m][c] + exponent : logits[m][c];
        largest[c] = m == 0 ? size : fmaxf(largest[c], size);
      }
    }

    if (any_lane(outgrows(largest[0], softmax_[0].top) || outgrows(largest[1], softmax_[1].top))) {
      TLLM_UNROLL
      for (int c = 0; c < 2; ++c) {
        const float factor = make_room(softmax_[c], max_lanes<4, kWarp>(largest[c]));
        TLLM_UNROLL
        for (int b = 0; b < kBlocks; ++b) sums_[b][c] *= factor, sums_[b][2 + c] *= factor;
      }
    }

    uint32_t weights[kMatrices];
    TLLM_UNROLL
    for (int m = 0; m < kMatrices; ++m) {
      float weight[2];
      TLLM_UNROLL
      for (int c = 0; c < 2; ++c) {
        weight[c] = fast_exp2(logits[m][c] - softmax_[c].top);
        softmax_[c].total += weight[c];
        if constexpr (Span::kTokenScales) weight[c] *= value_scales[m];
      }
      weights[m] = transpose_matrix(make_pair(typename Span::Element{}, weight[0], weight[1]));
    }
    span.add_values(weights, sums_, DecodeMemory::kSpare);
  }

  const Call& call_;
  int kv_head_;
  Range heads_;
  Words<2> query_[kBlocks];
  QueryScale scales_[2];
  Softmax softmax_[2] = {{kLowest, 0}, {kLowest, 0}};  // Until the end, each lane's total is of its own tokens.
  Floats<4> sums_[kBlocks] = {};
};

// The blocks are [pieces][kv_heads][eights of the group], so that those which read one page run together.
template <bool kCapped>
TLLM_INLINE void decode(const Call& call) {
  const int eights = ceil_div(call.group(), kDecodeHeads), first_head = block_index() % eights * kDecodeHeads;
  const int kv_head = block_index() / eights % call.kv_heads(), index = block_index() / eights / call.kv_heads();
  const Piece piece = call.scratch.pieces[index];
  if (piece.sequence < 0) return;
  const Sequence s = call.params.sequences[piece.sequence];
  const Range heads{first_head, lesser(first_head + kDecodeHeads, call.group())};
  if constexpr (kMayHaveRing) {
    if (piece.exact) {
      return DecodeWarp<DecodeMemory::ExactSpan, kCapped>(call, s.token_start, kv_head, heads)
          .template attend<1>(ExactSource<1>(call, piece.sequence, kv_head, s.past, s.past), index);
    }
  }
  const DecodeMemory::Source source{call, piece.sequence, kv_head, piece.range, DecodeMemory::kList};
  DecodeWarp<DecodeMemory::Span, kCapped>(call, s.token_start, kv_head, heads)
      .template attend<DecodeMemory::kStages>(source, index);
}

}  // namespace tllm::gpu
