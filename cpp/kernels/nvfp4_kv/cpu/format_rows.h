// The formats whose tile is 16 plain rows of T: unquantized, fp8, and fp8_dynamic, which has 16 float scales after the
// rows. Every format offers the same members; formats.h lists the formats.
#pragma once

#include "kernels/nvfp4_kv/cpu/span.h"

namespace tllm::TLLM_PATH {

template <class T, bool kDynamic = false>
struct RowFormat {
  static constexpr bool kFp8 = std::is_same_v<T, E4m3>;
  static constexpr float kLoadFactor = kFp8 ? kE4m3ShiftFactor : 1;

  static TLLM_INLINE T* row(uint8_t* tile, int token, int dim) { return reinterpret_cast<T*>(tile) + token * dim; }
  static TLLM_INLINE float* scales(uint8_t* tile, int dim) {
    return reinterpret_cast<float*>(row(tile, kTileTokens, dim));
  }

  // E4M3's NaN loads as a number. Append makes a whole row NaN or none of it, so its first code tells.
  static TLLM_INLINE bool hides_nan(uint8_t* tile, int token, int dim) {
    if constexpr (kFp8) return is_nan(*row(tile, token, dim));
    return false;
  }

  static void write_keys(const Rows& rows) {
    for (int r = 0; r < rows.count; ++r) {
      float* x = rows.x + r * rows.dim;
      const Slot slot = rows.slots[r];
      if constexpr (kFp8) {
        float scale = rows.scale;
        if constexpr (kDynamic) {
          scale = greater(std::numeric_limits<float>::min(), max_magnitude(x, rows.dim) / kE4m3Max);
          scales(slot.tile, rows.dim)[slot.token] = scale;
        }
        for (int d = 0; d < rows.dim; d += kLanes) store(x + d, load(x + d) / splat(scale));
      }
      narrow(x, rows.dim, row(slot.tile, slot.token, rows.dim));
    }
  }
  static void write_values(const Rows& rows) { write_keys(rows); }

  // Expands one token to floats, for sparse attention.
  static TLLM_INLINE void expand_key(Slot slot, int dim, float scale, float* out) {
    const float factor = kDynamic ? scales(slot.tile, dim)[slot.token] : scale;
    widen(row(slot.tile, slot.token, dim), dim, out, hides_nan(slot.tile, slot.token, dim) ? kNan : factor);
  }
  static void expand_value(Slot slot, int dim, float scale, float* out) { expand_key(slot, dim, scale, out); }

  // Expands a tile to floats, for prefill. Keys become [dim][16] if kKeysByChannel, else [16][dim] as values do.
  static constexpr bool kKeysByChannel = false;
  static void expand_keys(uint8_t* tile, int dim, float scale, float* out) {
    for (int token = 0; token < kTileTokens; ++token) expand_key({tile, token}, dim, scale, out + token * dim);
  }
  static void expand_values(uint8_t* tile, int dim, float scale, float* out) { expand_keys(tile, dim, scale, out); }

  // Reads spans for decode. Each method prefetches its own part of the span `next`.
  class Reader {
   public:
    static constexpr bool kApproximate = false;

    Reader(const DecodeRows& rows, float key_scale, float value_scale)
        : rows_(rows), key_scale_(key_scale), value_scale_(value_scale) {}

    // Writes the logits of at least the valid tokens.
    void logits(const Span& span, const Span& next, SpanValues& out) const {
      multiply(span, next, &Layout::Tile::keys, rows_.queries, rows_.key_dim, key_scale_, out);
      if (rows_.latent_queries == nullptr) return;
      SpanValues more = {};
      multiply(span, next, &Layout::Tile::values, rows_.latent_queries, rows_.value_dim, value_scale_, more);
      for (int h = 0; h < rows_.count; ++h) {
        for (int j = 0; j < kSpanTokens; j += kLanes) store(&out.at[h][j], load(&out.at[h][j]) + load(&more.at[h][j]));
      }
    }

    // Adds the valid tokens' values to the sums. It may overwrite `weights`.
    void accumulate(const Span& span, const Span& next, SpanValues& weights) const {
      const int dim = rows_.value_dim;
      for (int t = span.valid.begin / kTileTokens; t < span.used_tiles(); ++t) {
        apply_scales(span.tiles[t].values, dim, value_scale_, t, weights);
        const int begin = greater(span.valid.begin - t * kTileTokens, 0);
        const int tokens = lesser(span.valid.end - t * kTileTokens, kTileTokens) - begin;
        const T* values = row(span.tiles[t].values, begin, dim);
        const T* ahead = row(next.tiles[t].values, 0, dim);
        for_tiles(rows_.count, dim / kLanes, [&](auto count, int h, auto width, int vector) {
          float* sums = rows_.sums + h * dim + vector * kLanes;
          const float* weight = &weights.at[h][t * kTileTokens + begin];
          outer_products<count, width>(
              tokens, [&](int r, int v) { return load(sums + r * dim + v * kLanes); },
              [&](int r, int64_t k) { return weight[r * kSpanTokens + k]; },
              [&](int64_t k, int v) {
                // The tile is read by columns, but prefetched in address order.
                if (v == 0) {
                  prefetch_bytes<width * kLanes * sizeof(T)>(ahead + (vector * kTileTokens + k * width) * kLanes);
                }
                return load(values + k * dim + (vector + v) * kLanes);
              },
              [&](int r, int v, Floats x) { store(sums + r * dim + v * kLanes, x); });
        });
      }
    }

   private:
    void multiply(const Span& span, const Span& next, uint8_t* Layout::Tile::* side, const float* queries, int dim,
                  float scale, SpanValues& out) const {
      for (int t = 0; t < span.used_tiles(); ++t) {
        // Stopping at the last valid token also keeps stale subnormals, which are slow, out of the products.
        for (int token = 0; token < lesser(kTileTokens, span.valid.end - t * kTileTokens); token += 4) {
          for_chunks<3>(rows_.count, [&](auto count, int h) {
            dot_four_rows<count>(row(span.tiles[t].*side, token, dim), dim, queries + h * dim, dim,
                                 &out.at[h][t * kTileTokens + token], kSpanTokens,
                                 row(next.tiles[t].*side, token, dim));
          });
        }
        apply_scales(span.tiles[t].*side, dim, scale, t, out);
      }
    }

    TLLM_INLINE void apply_scales(uint8_t* tile, int dim, float scale, int t, SpanValues& values) const {
      if constexpr (kFp8) {
        for (int token = 0; token < kTileTokens; token += kLanes) {
          const Floats factor = (kDynamic ? load(scales(tile, dim) + token) : splat(scale)) * splat(kLoadFactor);
          for (int h = 0; h < rows_.count; ++h) {
            float* x = &values.at[h][t * kTileTokens + token];
            store(x, load(x) * factor);
          }
        }
        for (int token = 0; token < kTileTokens; ++token) {
          if (!hides_nan(tile, token, dim)) continue;
          for (int h = 0; h < rows_.count; ++h) values.at[h][t * kTileTokens + token] = kNan;
        }
      }
    }

    DecodeRows rows_;
    float key_scale_, value_scale_;
  };
};

}  // namespace tllm::TLLM_PATH
