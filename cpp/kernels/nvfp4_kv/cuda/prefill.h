// Prefill: a block takes a tile of query rows through their packed keys, and then through their exact ones.
//
// The block expands each packed span to 16 bits once, in shared memory, for all its warps. Query rows lie on the tensor
// cores' rows, so a lane has rows g and g + 8 of each of its warp's tiles, and logits become weights in place.
#pragma once

#include "kernels/nvfp4_kv/cuda/formats.h"
#include "kernels/nvfp4_kv/cuda/plan.h"
#include "kernels/nvfp4_kv/cuda/softmax.h"

namespace tllm::gpu {

constexpr int kPrefillThreads = kPrefillWarps * kWarp;
constexpr int kPrefillTiles = kDim <= 64 ? 4 : kDim <= 128 ? 2 : 1;  // Of keys, in a span.

// The queries, the stages, the expanded span, the list of tiles and the shifts. The outputs reuse all of it.
struct PrefillMemory {
  static constexpr int kStages = 2;
  using Span = Format::Span<kPrefillTiles>;
  using Source = PagedSource<kPrefillTiles>;
  using ExactSpan = WideSpan<Fp16, kPrefillTiles>;  // One stage of it, in the place of the expanded span.
  static constexpr int kQueryBytes = 2 * kDim + 16, kSpans = kPrefillRows * kQueryBytes;
  static constexpr int kExpanded = kSpans + kStages * Span::kBytes, kList = kExpanded + Span::kExpandedBytes;
  static constexpr int kListedSegments = kDim <= 256 ? 8 : 2;  // The largest heads leave no room for more.
  static constexpr int kShifts = kList + Source::kListBytes;
  static constexpr int kShiftsBytes = Source::kLacksMeans * kPrefillRows * kListedSegments * sizeof(float);
  static constexpr int kBytes = greater(kShifts + kShiftsBytes, kPrefillWarps* HeadRows::kBytes);
};

class PrefillBlock {
 public:
  TLLM_INLINE explicit PrefillBlock(const Call& call) : call_(call) {
    TLLM_UNROLL
    for (int r = 0; r < kLaneRows; ++r) softmax_[r] = {kLowest, 0};
  }

  TLLM_INLINE void run() {
    using Span = PrefillMemory::Span;
    locate();
    fetch_queries();
    const KeyRanges first = call_.keys_of(s_, position(0)), last = call_.keys_of(s_, position(last_row_));
    const PrefillMemory::Source pages{
        call_, sequence_, kv_head_, {first.packed.begin, last.packed.end}, PrefillMemory::kList};
    stream<Span, PrefillMemory::kStages, kPrefillThreads>(
        pages, PrefillMemory::kSpans, [](int) {},
        [&](int index, Span span) {
          const bool masked =
              pages.position(index, 0) < last.packed.begin || pages.position(index, kSpanTokens) > first.packed.end;
          add_span<false>(pages, index, span, span.template expand<kPrefillThreads>(PrefillMemory::kExpanded), masked);
        });
    TLLM_UNROLL
    for (int r = 0; r < kLaneRows; ++r) scale_sums(r, Span::expanded_value_unit(call_));

    if (kMayHaveRing && call_.params.ring_table) {
      locate();
      const ExactSource<kPrefillTiles> ring(call_, sequence_, kv_head_, position(0), position(last_row_));
      stream<PrefillMemory::ExactSpan, 1, kPrefillThreads>(
          ring, PrefillMemory::kExpanded, [](int) {},
          [&](int index, auto span) { add_span<true>(ring, index, span, span, true); });
    }
    locate();
    store();
  }

 private:
  static constexpr int kLaneRows = 2 * kPrefillRowTiles;
  static constexpr int kSpanTokens = kPrefillTiles * kTileTokens, kEights = kSpanTokens / 8;
  using Logits = Floats<4>[kPrefillRowTiles][kEights];

  // Each phase finds the block's work anew, so that no register carries it through the phase before.
  TLLM_INLINE void locate() {
    const RowTile tile = call_.scratch.row_tiles[block_index() / call_.kv_heads()];
    s_ = call_.params.sequences[tile.sequence];
    sequence_ = tile.sequence, kv_head_ = block_index() % call_.kv_heads(), first_row_ = tile.first_row;
    last_row_ = lesser(kPrefillRows, s_.new_tokens * call_.group() - first_row_) - 1;
  }

  // Rows count from the block's first. Those past the last act as the last does, and are not stored.
  static TLLM_INLINE int warp_row() { return warp_index() * kPrefillRowTiles * 16; }
  static TLLM_INLINE int own_row(int r) { return warp_row() + 8 * r + lane_row(); }
  TLLM_INLINE int new_token(int row) const { return (first_row_ + lesser(row, last_row_)) / call_.group(); }
  TLLM_INLINE int position(int row) const { return s_.past + new_token(row); }
  TLLM_INLINE int64_t query_row(int row) const {
    return call_.query_row(kv_head_, s_.token_start) + first_row_ + lesser(row, last_row_);
  }

  // They lie in the padding after each query, since the sums leave no registers for them.
  struct alignas(16) RowNotes {
    QueryScale scale;
    int position;
  };
  static TLLM_INLINE int notes_at(int row) { return row * PrefillMemory::kQueryBytes + 2 * kDim; }
  static TLLM_INLINE RowNotes notes(int r) { return load_shared<RowNotes>(notes_at(own_row(r))); }

  // They arrive with the first span.
  TLLM_INLINE void fetch_queries() const {
    for (uint32_t chunk = thread_index(); chunk < kPrefillRows * kDim / 8; chunk += kPrefillThreads) {
      const int row = chunk / (kDim / 8), channel = chunk % (kDim / 8) * 8;
      copy_async(row * PrefillMemory::kQueryBytes + 2 * channel,
                 call_.scratch.queries + query_row(row) * kDim + channel, true);
    }
    for (int row = thread_index(); row < kPrefillRows; row += kPrefillThreads) {
      store_shared(notes_at(row), RowNotes{call_.scratch.query_scales[query_row(row)], position(row)});
    }
  }

  TLLM_INLINE void scale_sums(int r, float factor) {
    TLLM_UNROLL
    for (int i = 0; i < 4 * kBlocks; ++i) sums_[r / 2][i / 2][r % 2 * 2 + i % 2] *= factor;
  }

  // Calls f(logit, token of the span) for this lane's logits of row r.
  template <class Function>
  static TLLM_INLINE void for_row(Logits& logits, int r, Function f) {
    TLLM_UNROLL
    for (int i = 0; i < 2 * kEights; ++i)
      f(logits[r / 2][i / 2][r % 2 * 2 + i % 2], i / 2 * 8 + 2 * lane_column() + i % 2);
  }

  static TLLM_INLINE int shift_at(int r, uint32_t segment) {
    constexpr int kListed = PrefillMemory::kListedSegments;
    return PrefillMemory::kShifts + (own_row(r) * kListed + segment % kListed) * sizeof(float);
  }

  // Lists the share that the means of the listed segments, from `first` on, have of the warp's logits.
  TLLM_INLINE void list_shifts(int first) const {
    const Corner at = downward();
    const auto* mean =
        reinterpret_cast<const uint32_t*>(call_.segment_mean(kv_head_, (first + lane_row()) * kSegmentTokens));
    Floats<4> products[kPrefillRowTiles] = {};
    TLLM_ROLLED
    for (int b = 0; mean && b < call_.key_dim / kBlockChannels; ++b) {
      const uint32_t low = mean[8 * b + lane_column()], high = mean[8 * b + 4 + lane_column()];
      TLLM_UNROLL
      for (int m = 0; m < kPrefillRowTiles; ++m) {
        const int row = warp_row() + 16 * m + at.token;
        mma(Fp16{}, products[m], load_matrices(row * PrefillMemory::kQueryBytes + 32 * b + at.byte), low, high);
      }
    }
    TLLM_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      if (PrefillMemory::kListedSegments < 8 && 2 * lane_column() >= PrefillMemory::kListedSegments) break;
      const float factor = notes(r).scale.factor;
      store_shared(shift_at(r, 2 * lane_column()),
                   Floats<2>{{products[r / 2][r % 2 * 2] * factor, products[r / 2][r % 2 * 2 + 1] * factor}});
    }
    sync_warp();
  }

  template <bool kExact, class Source, class Span, class Wide>
  TLLM_INLINE void add_span(const Source& source, int index, Span span, Wide wide, bool masked) {
    if (warp_row() > last_row_) return;
    const uint32_t start = source.position(index, 0), segment = start / kSegmentTokens;
    if (Source::kLacksMeans && (index == 0 || start % (PrefillMemory::kListedSegments * kSegmentTokens) == 0)) {
      list_shifts(segment & -PrefillMemory::kListedSegments);
    }
    Logits logits = {};
    multiply_keys(wide, logits);
    TLLM_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const float factor = notes(r).scale.factor * Span::key_unit(call_);
      const float shift = Source::kLacksMeans ? load_shared<float>(shift_at(r, segment)) : 0;
      for_row(logits, r, [&](float& logit, [[maybe_unused]] int token) {
        if constexpr (Span::kTokenScales) logit *= span.key_scale(token);
        logit = fmaf(logit, factor, shift);
      });
    }
    if (call_.params.soft_cap > 0) {
      TLLM_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        const float offset = notes(r).scale.offset;
        for_row(logits, r, [&](float& logit, int) { logit = soft_capped(logit + offset, call_.log2_cap()); });
      }
    }
    if (masked) {
      TLLM_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        const KeyRanges keys = call_.keys_of(s_, notes(r).position);
        for_row(logits, r, [&](float& logit, int token) {
          const int at = source.position(index, token);
          const bool seen = kExact ? keys.first.has(at) || keys.recent.has(at) : keys.packed.has(at);
          logit = seen ? logit : hidden_logit();
        });
      }
    }
    weigh(
        logits,
        [&]([[maybe_unused]] int token) {
          if constexpr (Span::kTokenScales) return source.holds(index, token) ? span.value_scale(token) : 0;
          return 1.0f;
        },
        Span::kTokenScales);
    add_values(wide, logits);
  }

  template <class Wide>
  TLLM_INLINE void multiply_keys(Wide wide, Logits& logits) const {
    const Corner query_at = downward(), key_at = rightward();
    TLLM_UNROLL_BY(4)  // Unrolled whole, it is given more registers for its loads than there are.
    for (int b = 0; b < kBlocks; ++b) {
      Words<4> queries[kPrefillRowTiles];
      TLLM_UNROLL
      for (int m = 0; m < kPrefillRowTiles; ++m) {
        const int row = warp_row() + 16 * m + query_at.token;
        queries[m] = load_matrices(row * PrefillMemory::kQueryBytes + 32 * b + query_at.byte);
      }
      TLLM_UNROLL
      for (int n = 0; n < kEights; n += 2) {
        const Words<4> keys = load_matrices(wide.key(8 * n + key_at.token, 32 * b + key_at.byte));
        TLLM_UNROLL
        for (int m = 0; m < kPrefillRowTiles; ++m) {
          mma(typename Wide::Element{}, logits[m][n], queries[m], keys[0], keys[1]);
          mma(typename Wide::Element{}, logits[m][n + 1], queries[m], keys[2], keys[3]);
        }
      }
    }
  }

  // Turns logits into weights, times value_scale(token) if `scaled`.
  template <class ValueScale>
  TLLM_INLINE void weigh(Logits& logits, ValueScale value_scale, bool scaled) {
    float largest[kLaneRows];
    bool outgrown = false;
    TLLM_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      largest[r] = hidden_logit();
      for_row(logits, r, [&](float logit, int token) {
        largest[r] = fmaxf(largest[r], scaled ? logit + exponent_of_scale(value_scale(token)) : logit);
      });
      outgrown |= outgrows(largest[r], softmax_[r].top);
    }
    if (any_lane(outgrown)) {
      TLLM_UNROLL
      for (int r = 0; r < kLaneRows; ++r) scale_sums(r, make_room(softmax_[r], max_lanes<1, 4>(largest[r])));
    }
    TLLM_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      for_row(logits, r, [&](float& logit, int token) {
        logit = fast_exp2(logit - softmax_[r].top);
        softmax_[r].total += logit;
        logit *= value_scale(token);
      });
    }
  }

  template <class Wide>
  TLLM_INLINE void add_values(Wide wide, const Logits& weights) {
    const Corner at = downward();
    TLLM_UNROLL
    for (int n = 0; n < kEights; n += 2) {
      Words<4> pairs[kPrefillRowTiles];
      TLLM_UNROLL
      for (int i = 0; i < 4 * kPrefillRowTiles; ++i) {
        const Floats<4>& from = weights[i / 4][n + i / 2 % 2];
        pairs[i / 4][i % 4] = make_pair(typename Wide::Element{}, from[i % 2 * 2], from[i % 2 * 2 + 1]);
      }
      TLLM_UNROLL
      for (int b = 0; b < kBlocks; ++b) {
        const Words<4> values = load_matrices_transposed(wide.value(8 * n + at.token, 32 * b + at.byte));
        TLLM_UNROLL
        for (int m = 0; m < kPrefillRowTiles; ++m) {
          mma(typename Wide::Element{}, sums_[m][2 * b], pairs[m], values[0], values[1]);
          mma(typename Wide::Element{}, sums_[m][2 * b + 1], pairs[m], values[2], values[3]);
        }
      }
    }
  }

  // Every row sees a key, so the block has streamed a span, whose last barrier freed the shared memory.
  TLLM_INLINE void store() {
    const HeadRows averages{warp_index() * HeadRows::kBytes};
    TLLM_UNROLL
    for (int m = 0; m < kPrefillRowTiles; ++m) {
      if (warp_row() + 16 * m > last_row_) return;
      OutputRow rows[2];
      TLLM_UNROLL
      for (int h = 0; h < 2; ++h) {
        const int r = 2 * m + h, row = own_row(r), head = kv_head_ * call_.group() + (first_row_ + row) % call_.group();
        const Softmax softmax{softmax_[r].top, sum_lanes<1, 4>(softmax_[r].total)};
        const float offset = call_.scratch.query_scales[query_row(row)].offset;
        rows[h] = output_row(call_, s_.token_start + new_token(row), head, softmax, offset);
        if (row > last_row_) rows[h].index = -1;
        TLLM_UNROLL
        for (int n = 0; n < 2 * kBlocks; ++n) {
          const Floats<2> x{{sums_[m][n][2 * h] * rows[h].weight, sums_[m][n][2 * h + 1] * rows[h].weight}};
          store_shared(averages.at(8 * h + lane_row(), 8 * n + 2 * lane_column()), x);
        }
      }
      sync_warp();
      TLLM_ROLLED
      for (int block = 0; block < call_.value_dim / kBlockChannels; ++block) {
        store_outputs(call_, kv_head_, averages, block, rows);
      }
      sync_warp();
    }
  }

  const Call& call_;
  Sequence s_;
  int sequence_, kv_head_, first_row_, last_row_;
  Softmax softmax_[kLaneRows];  // Until the end, each lane's total is of its own tokens.
  Floats<4> sums_[kPrefillRowTiles][2 * kBlocks] = {};
};

// The blocks are [row tiles][kv_heads].
TLLM_INLINE void prefill(const Call& call) {
  if (call.scratch.row_tiles[block_index() / call.kv_heads()].sequence >= 0) PrefillBlock(call).run();
}

}  // namespace tllm::gpu
