// The NVFP4 format: its quantizer, and the members that format_rows.h describes.
#pragma once

#include "kernels/nvfp4_kv/cuda/nvfp4_aim.h"
#include "kernels/nvfp4_kv/cuda/nvfp4_span.h"

namespace tllm::gpu {

// Rounds to E2M1, by adding a float whose last place is the grid's step there.
TLLM_INLINE float round_to_grid(float x) {
  x = fmaxf(fminf(x, kE2m1Max), -kE2m1Max);
  const float power = fmaxf(bit_cast<float>(bit_cast<uint32_t>(x) & 0x7F800000u), 1);
  return fmaf(power, -0x1.8p22f, fmaf(power, 0x1.8p22f, x));
}

class Nvfp4Writer {
  using Gain = SharedRows<kBlockChannels>;  // What rounding added to each value of the current block.
  // The feedback within the current block, or zeros. Each thread fetches one entry, a block ahead.
  static constexpr int kWithin = Gain::kBytes + Aim::kBytes, kCodes = kWithin + kAppendThreads * sizeof(float);

 public:
  static constexpr int kScratchBytes = kCodes + kRows * (kDim + 8);

  TLLM_INLINE explicit Nvfp4Writer(const NewRows& rows)
      : rows_(rows), gain_{rows.scratch}, aim_{rows, rows.scratch + Gain::kBytes} {}

  TLLM_INLINE void write() {
    const int blocks = rows_.dim / kBlockChannels;
    store_shared(within_at(own_row(), own_channel()), fetch_within(0));
    if (rows_.query_map) aim_.find_queries();
    sync_block();
    for (int block = 0; block < blocks; ++block) {
      const float next = fetch_within(lesser(block + 1, blocks - 1));
      quantize(block);
      if (rows_.feedback == nullptr) continue;
      sync_block();
      store_shared(within_at(own_row(), own_channel()), next);
      const float* feedback = rows_.feedback + block * kBlockChannels * rows_.dim;
      for (int later = block + 1 + warp_index(); later < blocks; later += kAppendWarps) {
        add_product(RowBlock::load(rows_.x, later), gain_, 1, feedback + later * kBlockChannels, rows_.dim)
            .store(rows_.x, later);
      }
      sync_block();
    }
    sync_block();  // Other threads pack the codes.
    rows_.are_keys ? store_keys() : store_values();
  }

 private:
  TLLM_INLINE int code_at(int row, int channel) const { return rows_.scratch + kCodes + row * (kDim + 8) + channel; }
  TLLM_INLINE int within_at(int from, int to) const {
    return rows_.scratch + kWithin + (from * kBlockChannels + to) * sizeof(float);
  }

  TLLM_INLINE float fetch_within(int block) const {
    const int start = block * kBlockChannels;
    return rows_.feedback ? rows_.feedback[(start + own_row()) * rows_.dim + start + own_channel()] : 0;
  }

  // Rounds the row's block in steps of `step`, and returns the squared error. `scaled` gets what it rounded,
  // and `drift` the row's after this block.
  TLLM_INLINE float try_step(int block, float step, Floats<4> (&scaled)[4], float& drift) const {
    const int start = block * kBlockChannels;
    const float inverse = 1 / step;
    TLLM_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      scaled[quad] = load_shared<Floats<4>>(rows_.x.at(own_row(), start + 4 * quad));
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) scaled[quad][i] *= inverse;
    }
    float squares = 0;
    drift = drift_ * inverse;
    TLLM_UNROLL
    for (int i = 0; i < kBlockChannels; ++i) {
      const Aim::Channel aim = rows_.query_map ? aim_.channel(i) : Aim::Channel{};
      const float wanted = scaled[i / 4][i % 4];
      scaled[i / 4][i % 4] = fmaf(drift, aim.share, wanted);
      const float gain = round_to_grid(scaled[i / 4][i % 4]) - wanted;
      drift = fmaf(gain, aim.query, drift);
      squares = fmaf(gain, gain, squares);
      if (rows_.feedback == nullptr) continue;  // Also keeps the compiler from loading all shares first, and spilling.
      TLLM_UNROLL
      for (int quad = i / 4; quad < 4; ++quad) {
        const auto shares = load_shared<Floats<4>>(within_at(i, 4 * quad));
        TLLM_UNROLL
        for (int j = 4 * quad; j < 4 * quad + 4; ++j) {
          if (j == i) squares = fmaf(gain * shares[j % 4], gain, squares);
          if (j > i) scaled[quad][j % 4] = fmaf(gain, shares[j % 4], scaled[quad][j % 4]);
        }
      }
    }
    if (rows_.query_map) squares = fmaf(drift / aim_.leverage_after(block), drift, squares);
    drift *= step;
    return squares * step * step;
  }

  // The scale of least error. Each of a row's threads tries one, and the best leaves its values in `gain_`.
  TLLM_INLINE E4m3 search_scale(int block, float amax) {
    const int nearest = nearest_scale(amax, rows_.scale).bits, index = own_channel();
    Floats<4> scaled[4];
    if (rows_.query_map) aim_.list_channels(block);
    float drift;
    const float error = try_step(block, to_float(candidate_scale(nearest, index)) * rows_.scale, scaled, drift);
    const auto least = [](uint32_t a, uint32_t b) { return lesser(a, b); };
    const int best = reduce_lanes<1, kScaleCandidates>(rank_candidate(error, index), least) & 15;
    if (rows_.query_map) drift_ = bit_cast<float>(from_lane(bit_cast<uint32_t>(drift), (lane() & 16) + best));
    sync_warp();
    TLLM_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      if (index == best) store_shared(gain_.at(own_row(), 4 * quad), scaled[quad]);
    }
    sync_warp();
    return amax == 0 ? E4m3{1} : candidate_scale(nearest, best);
  }

  TLLM_INLINE void quantize(int block) {
    const int row = own_row(), channel = block * kBlockChannels + own_channel();
    const float x = rows_.x.get(row, channel), amax = max_lanes<1, kBlockChannels>(fabsf(x));
    const E4m3 scale = rows_.search ? search_scale(block, amax) : nearest_scale(amax, rows_.scale);
    const float step = to_float(scale) * rows_.scale;
    const float scaled = rows_.search ? gain_.get(row, own_channel()) : x / step, rounded = round_to_grid(scaled);
    const uint32_t code = encode_magnitude<1, 1>(rounded, kE2m1Max) | (scaled < 0 ? 8 : 0);
    store_shared(code_at(row, channel), static_cast<uint8_t>(code));
    gain_.set(row, own_channel(), rounded * step - x);
    const Slot slot = rows_.slot(row);
    if (slot.tile == nullptr) return;
    // Readers give unused slots a weight of zero, which a stale kNanScale would survive. So those are cleared.
    E4m3* scales = tile_scales(slot.tile, rows_.dim, block);
    const int token = own_channel();
    if (token == slot.token) scales[token] = x != x ? E4m3{kNanScale} : scale;
    if (token > slot.token && slot.is_last) scales[token] = {0};
  }

  // Neighbouring threads take neighbouring tokens, whose words are neighbours too.
  TLLM_INLINE void store_keys() const {
    const int row = own_channel();
    const Slot slot = rows_.slot(row);
    for (int half = own_row(); slot.tile && half < rows_.dim / 8; half += kRows) {
      const auto codes = load_shared<Words<2>>(code_at(row, 8 * half));
      reinterpret_cast<uint32_t*>(slot.tile + half * kHalfBytes)[slot.token] = codes[0] | codes[1] << 4;
    }
  }

  // A word has eight tokens. Those that this block lacks are old, or another block is writing them now.
  TLLM_INLINE void store_values() const {
    for (int channel = thread_index(); channel < rows_.dim; channel += kAppendThreads) {
      uint32_t mask = 0, bits = 0;
      for (int row = 0; row < kRows; ++row) {
        const Slot slot = rows_.slot(row);
        if (slot.tile == nullptr) continue;
        const int shift = code_shift(slot.token & 7);
        mask |= 15u << shift, bits |= uint32_t{load_shared<uint8_t>(code_at(row, channel))} << shift;
        if ((slot.token & 7) < 7 && row + 1 < kRows && rows_.slot(row + 1).tile == slot.tile) continue;
        uint8_t* half = slot.tile + (channel >> 4) * kBlockBytes + (slot.token >> 3) * kHalfBytes;
        uint32_t* word = reinterpret_cast<uint32_t*>(half) + (channel & 15);
        if (mask == ~0u) {
          *word = bits;
        } else {
          replace_bits(word, mask, bits);
        }
        mask = bits = 0;
      }
    }
  }

  const NewRows& rows_;
  Gain gain_;
  Aim aim_;
  float drift_ = 0;
};

struct Nvfp4Format {
  using Element = Fp16;
  template <int kTiles>
  using Span = Nvfp4Span<kTiles>;
  static constexpr int kDecodeTiles = 2, kScratchBytes = Nvfp4Writer::kScratchBytes;
  static TLLM_INLINE void write(const NewRows& rows) { Nvfp4Writer(rows).write(); }
};

}  // namespace tllm::gpu
