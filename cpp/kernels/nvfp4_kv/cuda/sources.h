// Where keys and values come from, and the pipeline that streams them through shared memory a span at a time.
#pragma once

#include "kernels/nvfp4_kv/cuda/call.h"

namespace tllm::gpu {

// Decode's single warp is short of instructions, and prefill's block of registers.
template <int kThreads>
TLLM_INLINE uint32_t copying_thread() {
  return kThreads == kWarp ? thread_index() : fresh_thread_index();
}

// One token's stored key and value, as rows of bytes.
struct TokenRows {
  const uint8_t *key, *value;
  bool valid;  // If not, the pointers may lead anywhere.
};

// The keys `range` of one sequence and KV head, from their pages. Each span lies within one segment.
//
// Finding a tile takes a division and a load from the block table, so a warp finds 32 at once and lists them in shared
// memory.
template <int kTiles>
struct PagedSource {
  static constexpr int kSpanTokens = kTiles * kTileTokens;
  static constexpr int kSpansPerLookup = kWarp / kTiles;
  static constexpr bool kLacksMeans = kMayHaveRing;  // The recipes that have segment means have a ring too.
  static_assert(kSegmentTokens % kSpanTokens == 0);
  static constexpr int kListBytes = kWarp * sizeof(Layout::Tile);

  const Call& call;
  int sequence, kv_head;
  Range range;
  int list;

  TLLM_INLINE int start() const { return range.begin & -kSpanTokens; }
  TLLM_INLINE int spans() const { return range.size() ? ceil_div(range.end - start(), kSpanTokens) : 0; }
  TLLM_INLINE int position(int span, int token) const { return start() + span * kSpanTokens + token; }
  TLLM_INLINE bool holds(int span, int token) const {
    return static_cast<uint32_t>(position(span, token) - range.begin) < static_cast<uint32_t>(range.end - range.begin);
  }

  // A tile outside the range may have no page, so the nearest one stands in for it.
  TLLM_INLINE void look_up(int span) const {
    const int thread = fresh_thread_index();
    if (thread >= kWarp) return;
    const int index = clamp(position(span, thread * kTileTokens), range.begin, range.end - 1) / kTileTokens;
    store_shared(list + thread * sizeof(Layout::Tile), call.tile(sequence, kv_head, index));
  }

  TLLM_INLINE Layout::Tile tile(int span, int index) const {
    return load_shared<Layout::Tile>(list + ((span * kTiles & (kWarp - 1)) + index) * sizeof(Layout::Tile));
  }

  TLLM_INLINE TokenRows rows(int span, int token, int element_bytes) const {
    const Layout::Tile from = tile(span, token >> 4);
    const int row = (token & (kTileTokens - 1)) * element_bytes;
    return {from.keys + row * call.key_dim, from.values + row * call.value_dim, holds(span, token)};
  }
};

// The keys that any query from `first_query` to `last_query` reads in 16 bits: the first tokens, then the recent ones.
template <int kTiles>
struct ExactSource {
  static constexpr int kSpanTokens = kTiles * kTileTokens;
  static constexpr int kSpansPerLookup = 1 << 20;  // It looks nothing up.
  static constexpr bool kLacksMeans = false;

  const Call& call;
  int sequence, kv_head;
  Sequence s;
  Range first, recent;

  TLLM_INLINE ExactSource(const Call& of, int index, int head, int first_query, int last_query)
      : call(of), sequence(index), kv_head(head), s(of.params.sequences[index]) {
    const KeyRanges earliest = call.keys_of(s, first_query);
    const int end = call.keys_of(s, last_query).recent.end;
    first = {earliest.first.begin, lesser(s.exact_first, end)};
    recent = {greater(earliest.recent.begin, s.exact_first), end};
  }

  TLLM_INLINE int spans() const { return ceil_div(first.size() + recent.size(), kSpanTokens); }
  TLLM_INLINE int position(int span, int token) const {
    const int index = span * kSpanTokens + token;
    return index < first.size() ? first.begin + index : recent.begin + index - first.size();
  }
  TLLM_INLINE bool holds(int span, int token) const {
    return span * kSpanTokens + token < first.size() + recent.size();
  }
  TLLM_INLINE void look_up(int) const {}

  TLLM_INLINE TokenRows rows(int span, int token, int) const {
    const bool valid = holds(span, token);
    const Fp16* row = valid ? call.exact(sequence, s, position(span, token)) : call.scratch.staged;
    const auto* key = reinterpret_cast<const uint8_t*>(row + kv_head * (call.key_dim + call.value_dim));
    return {key, key + 2 * call.key_dim, valid};
  }
};

// Calls consume(span index, Span) for each span, while the next kStages - 1 are on their way. The stages lie at
// `start`. prepare(span index) comes before each run of up to kSpansPerLookup spans, with the first of them.
template <class Span, int kStages, int kThreads, class Source, class Prepare, class Consume>
TLLM_INLINE void stream(const Source& source, int start, Prepare prepare, Consume consume) {
  const auto stage = [&](int span) { return Span{start + (span & (kStages - 1)) * Span::kBytes}; };
  const int spans = source.spans(), steps = spans ? spans + kStages - 1 : 0;
  for (int first = 0; first < steps; first += Source::kSpansPerLookup) {
    source.look_up(first);
    prepare(greater(first - (kStages - 1), 0));
    sync<kThreads>();
    const int last = lesser(first + Source::kSpansPerLookup, steps);
    TLLM_ROLLED
    for (int ahead = first; ahead < last; ++ahead) {
      if (ahead < spans) stage(ahead).template fetch<kThreads>(source, ahead);
      commit_copies();
      wait_copies<kStages - 1>();
      sync<kThreads>();  // Each thread has waited only for its own copies.
      if (const int span = ahead - (kStages - 1); span >= 0) consume(span, stage(span));
      sync<kThreads>();  // The next step overwrites this stage.
    }
  }
}

}  // namespace tllm::gpu
