// Decode on packed NVFP4 tiles, in 8-bit integer dot products. docs/kernels.md explains the error budget.
#pragma once

#include "kernels/nvfp4_kv/cpu/nvfp4_tile.h"

namespace tllm::TLLM_PATH::nvfp4 {

constexpr int kMaxBlocks = kMaxHeadDim / kBlockChannels;
constexpr int kKeyBias = 12;  // Makes the doubled codes unsigned, as the dot product needs.

// Query heads in int8, with a step for each block: value = code * multiplier * unit.
struct Int8Queries {
  // Already spread over the lanes, so that loading is part of the instruction that uses them.
  struct Block {
    Words quads[4];
    Words start;  // Cancels kKeyBias.
    Words multiplier;
  };
  Block* blocks;  // [block][heads]
  int heads;
  float unit[kDecodeHeads] = {};

  // Rounds x to head h, and leaves the remainder in x.
  void take(int h, float* x, int dim) {
    constexpr float kLargestMultiplier = 32767;
    unit[h] = greater(max_magnitude(x, dim) / (127 * (kLargestMultiplier - 1)), std::numeric_limits<float>::min());
    for (int b = 0; b < dim / kBlockChannels; ++b, x += kBlockChannels) {
      const float wanted = max_magnitude(x, kBlockChannels) / (127 * unit[h]) + 1;
      const int multiplier = static_cast<int>(wanted < kLargestMultiplier ? wanted : kLargestMultiplier);
      const Floats step = splat(static_cast<float>(multiplier) * unit[h]), magic = splat(0x1.8p23f);
      float rounded[kBlockChannels];  // The lowest byte of each is the code.
      for (int i = 0; i < kBlockChannels; i += kLanes) {
        const Floats biased = load(x + i) / step + magic;
        store(rounded + i, biased);
        store(x + i, load(x + i) - (biased - magic) * step);
      }
      int8_t codes[kBlockChannels];
      int total = 0;
      for (int i = 0; i < kBlockChannels; ++i) total += codes[i] = static_cast<int8_t>(bit_cast<uint32_t>(rounded[i]));
      Block& block = blocks[b * heads + h];
      uint32_t quads[4];
      memcpy(quads, codes, sizeof codes);
      for (int i = 0; i < 4; ++i) block.quads[i] = splat_word(quads[i]);
      block.start = splat_word(accumulator_word(-kKeyBias * total));
      block.multiplier = splat_word(multiplier_word(multiplier));
    }
  }
};

class Reader {
 public:
  // Queries and weights are rounded to 8 bits. Where that matters, the caller asks for a finer reading.
  static constexpr bool kApproximate = true;
  // The RMS error of a span's weights all together, over its heaviest weight.
  static constexpr float kWeightError = 0.0125f;

  Reader(const DecodeRows& rows, float key_scale, float value_scale)
      : rows_(rows),
        key_factor_(key_scale * kCodeFactor),
        value_factor_(value_scale * kCodeFactor),
        query_dim_(rows.key_dim + (rows.latent_queries ? rows.value_dim : 0)),
        coarse_{reinterpret_cast<Int8Queries::Block*>(rows.workspace), rows.count},
        fine_{coarse_.blocks + query_dim_ / kBlockChannels * rows.count, rows.count} {
    static_assert(2 * kDecodeHeads * sizeof(Int8Queries::Block) + kSpanTokens * kBytesPerToken <=
                  kWorkspaceRows * kBlockChannels * sizeof(float));
    constexpr float kDoubledCodeRms = 6;
    for (int h = 0; h < rows.count; ++h) {
      float rest[2 * kMaxHeadDim];
      widen(rows.queries + h * rows.key_dim, rows.key_dim, rest);
      if (rows.latent_queries) {
        widen(rows.latent_queries + h * rows.value_dim, rows.value_dim, rest + rows.key_dim, value_scale / key_scale);
      }
      coarse_.take(h, rest, query_dim_);
      Floats squares = splat(0);
      for (int d = 0; d < query_dim_; d += kLanes) squares = fma(load(rest + d), load(rest + d), squares);
      logit_error_[h] = std::sqrt(sum(squares)) * kDoubledCodeRms * key_factor_ / kLog2E;
      fine_.take(h, rest, query_dim_);
    }
  }

  void logits(const Span& span, const Span& next, SpanValues& out) {
    if (rows_.latent_queries) join_latents(span, next);
    const Span &keys = keys_of(span), &ahead = keys_of(next);
    for_chunks<4>(rows_.count, [&](auto count, int h) { add_logits<count, false>(coarse_, keys, ahead, h, out); });
    if (!span.whole()) {
      for (int j = 0; j < kSpanTokens; j += kLanes) store(magnitudes_ + j, span.mask(j, load(magnitudes_ + j), 0));
    }
    largest_magnitude_ = max_magnitude(magnitudes_, kSpanTokens);
  }

  // The last span's logit j of head h is off by about logit_error(h) * magnitudes()[j], in natural units.
  float logit_error(int h) const { return logit_error_[h]; }
  const float* magnitudes() const { return magnitudes_; }
  float largest_magnitude() const { return largest_magnitude_; }

  // Adds what the query's next 8 bits contribute.
  void refine_logits(const Span& span, int h, SpanValues& logits) {
    add_logits<1, true>(fine_, keys_of(span), keys_of(span), h, logits);
  }

  // Adds a head's heaviest weights in a pass of their own and zeroes them, which leaves the rest a finer step.
  void accumulate_heaviest(const Span& span, int h, SpanValues& weights) const {
    const Floats limit = splat(max_magnitude(weights.at[h], kSpanTokens) / 5);
    SpanValues heavy;
    for (int j = 0; j < kSpanTokens; j += kLanes) {
      const Floats weight = load(&weights.at[h][j]), light = select_less(weight, limit, weight, splat(0));
      store(&weights.at[h][j], light);
      store(&heavy.at[h][j], weight - light);
    }
    for (int t = 0; t < span.used_tiles(); t += 2) {
      if (max_magnitude(&heavy.at[h][t * kTileTokens], 2 * kTileTokens) > 0) {
        accumulate_pair<1>(span, span, t, h, heavy);
      }
    }
  }

  void accumulate(const Span& span, const Span& next, const SpanValues& weights) const {
    for (int t = 0; t < span.used_tiles(); t += 2) {
      for_chunks<4>(rows_.count, [&](auto count, int h) { accumulate_pair<count>(span, next, t, h, weights); });
    }
  }

 private:
  const Span& keys_of(const Span& span) const { return rows_.latent_queries ? joined_ : span; }

  // Makes packed key tiles that have the keys' channels and then the values'.
  void join_latents(const Span& span, const Span& next) {
    const int key_blocks = rows_.key_dim / kBlockChannels, value_blocks = rows_.value_dim / kBlockChannels;
    auto* to = reinterpret_cast<uint8_t*>(fine_.blocks + query_dim_ / kBlockChannels * rows_.count);
    joined_.valid = span.valid;
    for (int t = 0; t < span.used_tiles(); ++t, to += query_dim_ * kBytesPerToken) {
      const Layout::Tile from = span.tiles[t];
      for (int at = 0; at < rows_.key_dim * kBytesPerToken; at += kCacheLine) prefetch(next.tiles[t].keys + at);
      memcpy(to, from.keys, key_blocks * kBlockBytes);
      for (int b = 0; b < value_blocks; ++b)
        transpose_codes(from.values + b * kBlockBytes, to + (key_blocks + b) * kBlockBytes);
      memcpy(tile_scales(to, query_dim_, 0), tile_scales(from.keys, rows_.key_dim, 0), rows_.key_dim);
      memcpy(tile_scales(to, query_dim_, key_blocks), tile_scales(from.values, rows_.value_dim, 0), rows_.value_dim);
      joined_.tiles[t].keys = to;
    }
  }

  // Tokens lie across the lanes, so there are no horizontal sums.
  template <int kHeads, bool kRefine>
  void add_logits(const Int8Queries& queries, const Span& span, const Span& next, int head, SpanValues& out) {
    // Copies, because any vector store might change the originals for all that the compiler knows.
    const int dim = query_dim_, tokens = span.used_tiles() * kTileTokens;
    const int64_t query_stride = queries.heads;
    const Int8Queries::Block* const first_query = queries.blocks + head;
    float factors[kHeads];
    for (int h = 0; h < kHeads; ++h) factors[h] = queries.unit[head + h] * key_factor_;

    for (uint32_t j = 0; j < static_cast<uint32_t>(tokens); j += kLanes) {
      const uint32_t token = j % kTileTokens;
      uint8_t* const tile = span.tiles[j / kTileTokens].keys;
      const uint8_t* ahead = next.tiles[j / kTileTokens].keys + token * (dim / kBlockChannels) * kBytesPerToken;
      const uint8_t *block = tile + token * 4, *const end = block + dim / kBlockChannels * kBlockBytes;
      const E4m3* block_scales = tile_scales(tile, dim, 0) + token;
      const Int8Queries::Block* query = first_query;
      Floats totals[kHeads] = {}, largest = splat(0);
      do {
        if (!kRefine) prefetch_bytes<kLanes * kBytesPerToken>(ahead);
        const Floats scale = load_positive(block_scales);
        largest = max(largest, scale);
        Words acc[kHeads];
        TLLM_UNROLL
        for (int h = 0; h < kHeads; ++h) acc[h] = query[h].start;
        TLLM_UNROLL
        for (int quad = 0; quad < 4; ++quad) {
          const Words codes = unpack<kKeyBias>(block, 0, quad);
          TLLM_UNROLL
          for (int h = 0; h < kHeads; ++h) acc[h] = dot_keys(acc[h], codes, query[h].quads[quad]);
        }
        TLLM_UNROLL
        for (int h = 0; h < kHeads; ++h) totals[h] = fma(dot_total(acc[h], query[h].multiplier), scale, totals[h]);
        ahead += kLanes * kBytesPerToken, block_scales += kTileTokens, query += query_stride;
      } while ((block += kBlockBytes) != end);

      if (!kRefine) store(magnitudes_ + j, largest);
      TLLM_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        float* logit = &out.at[head + h][j];
        store(logit, kRefine ? fma(totals[h], splat(factors[h]), load(logit)) : totals[h] * splat(factors[h]));
      }
    }
  }

  // Tiles t and t + 1. Each weight times its block's scale is rounded to 8 bits, on one step for each head.
  template <int kHeads>
  void accumulate_pair(const Span& span, const Span& next, int t, int head, const SpanValues& weights) const {
    constexpr int kVectors = 2 * kVectors16;
    // Weights add up to at most kWeightSum, and codes reach 12: the sum then fits a 16-bit accumulator.
    constexpr float kLargestWeight = 255, kWeightSum = 2700;
    // A weight is the product of two 16-bit fractions: its token's, and its block's scale over the token's largest.
    constexpr float kTokenUnit = 16, kBlockUnit = 32768 / kTokenUnit;
    const int dim = rows_.value_dim, blocks = dim / kBlockChannels, start = t * kTileTokens;

    Floats block_scales[kMaxBlocks][kVectors], largest[kVectors], to_fraction[kVectors];
    TLLM_UNROLL
    for (int v = 0; v < kVectors; ++v) largest[v] = splat(0x1p-20f);  // Under the smallest scale.
    for (int b = 0; b < blocks; ++b) {
      TLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        block_scales[b][v] =
            load_positive(tile_scales(span.tiles[t + v / kVectors16].values, dim, b) + v % kVectors16 * kLanes);
        largest[v] = max(largest[v], block_scales[b][v]);
      }
    }
    // A stale scale may be NaN. Its token's fraction is 0, and in integers that cancels whatever NaN turned into.
    if (!span.whole()) {
      for (int v = 0; v < kVectors; ++v) largest[v] = span.mask(start + v * kLanes, largest[v], 1);
    }
    TLLM_UNROLL
    for (int v = 0; v < kVectors; ++v) to_fraction[v] = splat(kBlockUnit) / largest[v];

    // The heads' steps are found together, as four lanes of one reduction.
    const float* p = &weights.at[head][start];
    Floats tops[4] = {}, totals[4] = {};
    TLLM_UNROLL
    for (int n = 0; n < kHeads * kVectors; ++n) {
      const int h = n / kVectors, v = n % kVectors;
      const Floats u = load(p + h * kSpanTokens + v * kLanes) * largest[v];
      tops[h] = v ? max(tops[h], u) : u, totals[h] = v ? totals[h] + u : u;
    }
    // `max` keeps a NaN in its second argument, so a valid token's NaN scale reaches the sums through the step.
    const Floats step =
        max(splat(0x1p-100f), max(maxima(tops[0], tops[1], tops[2], tops[3]) * splat(1 / kLargestWeight),
                                  sums(totals[0], totals[1], totals[2], totals[3]) * splat(1 / kWeightSum)));
    float to_steps[kLanes], steps[kLanes];
    store(to_steps, splat(kTokenUnit) / step);
    store(steps, step * splat(value_factor_));
    Shorts token_fractions[kHeads];
    TLLM_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      Floats u[kVectors];
      TLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        u[v] = load(p + h * kSpanTokens + v * kLanes) * largest[v] * splat(to_steps[h]);
      }
      token_fractions[h] = round_to_shorts(u);
    }

    alignas(kCacheLine) uint32_t bytes[kMaxBlocks][kHeads][8];
    for (int b = 0; b < blocks; ++b) {
      Floats ratios[kVectors];
      TLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) ratios[v] = block_scales[b][v] * to_fraction[v];
      const Shorts block_fractions = round_to_shorts(ratios);
      TLLM_UNROLL
      for (int h = 0; h < kHeads; ++h) store_products(bytes[b][h], token_fractions[h], block_fractions);
    }

    // Copies, because any vector store might change the originals for all that the compiler knows.
    float* const out = rows_.sums + head * dim;
    const uint8_t* const tiles[2] = {span.tiles[t].values, span.tiles[t + 1].values};
    const uint8_t* const ahead[2] = {next.tiles[t].values, next.tiles[t + 1].values};
    for (int64_t b = 0; b < blocks; ++b) {
      Words acc[kHeads][kVectors16];
      TLLM_UNROLL
      for (int h = 0; h < kHeads; ++h) {
        const Words first = splat_word(accumulator_word(-kValueBias * (kValueBias ? sum_bytes(bytes[b][h]) : 0)));
        TLLM_UNROLL
        for (int v = 0; v < kVectors16; ++v) acc[h][v] = first;
      }
      TLLM_UNROLL
      for (int i = 0; i < 2; ++i) {
        prefetch_bytes<kTileTokens * kBytesPerToken>(ahead[i] + b * kTileTokens * kBytesPerToken);
        const uint8_t* block = tiles[i] + b * kBlockBytes;
        TLLM_UNROLL
        for (int quad = 0; quad < 4; ++quad) {
          Words codes[kVectors16];
          TLLM_UNROLL
          for (int v = 0; v < kVectors16; ++v) codes[v] = unpack<kValueBias>(block, v * kLanes, quad);
          TLLM_UNROLL
          for (int h = 0; h < kHeads; ++h) {
            const Words weights = splat_word(bytes[b][h][quad_slot(4 * i + quad)]);
            TLLM_UNROLL
            for (int v = 0; v < kVectors16; ++v) acc[h][v] = dot_values(acc[h][v], weights, codes[v]);
          }
        }
      }
      TLLM_UNROLL
      for (int n = 0; n < kHeads * kVectors16; ++n) {
        const int h = n / kVectors16, v = n % kVectors16;
        float* at = out + h * int64_t{dim} + b * kBlockChannels + v * kLanes;
        store(at, fma(dot_total(acc[h][v]), splat(steps[h]), load(at)));
      }
    }
  }

  static TLLM_INLINE int sum_bytes(const uint32_t* words) {
    int total = 0;
    for (int i = 0; i < 32; ++i) total += reinterpret_cast<const uint8_t*>(words)[i];
    return total;
  }

  DecodeRows rows_;
  float key_factor_, value_factor_;
  int query_dim_;
  Int8Queries coarse_, fine_;
  Span joined_;  // In latent attention, the last span's keys.
  float logit_error_[kDecodeHeads], largest_magnitude_ = 0;
  alignas(kCacheLine) float magnitudes_[kSpanTokens] = {};  // Each key's largest scale.
};

}  // namespace tllm::TLLM_PATH::nvfp4
