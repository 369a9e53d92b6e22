// The NVFP4 format: its quantizer, and the members that format_rows.h describes.
#pragma once

#include "kernels/nvfp4_kv/cuda/nvfp4_span.h"

namespace tllm::gpu {

// Rounds a magnitude to E2M1, by adding a float whose last place is the grid's step there.
TLLM_INLINE float round_magnitude(float x) {
  x = fminf(x, kE2m1Max);
  const float magic = bit_cast<float>(bit_cast<uint32_t>(fmaxf(x, 1)) & 0x7F800000u) * 0x1p22f;
  return (x + magic) - magic;
}

class Nvfp4Writer {
 public:
  TLLM_INLINE explicit Nvfp4Writer(const NewRows& rows) : rows_(rows), gain_{rows.spare} {}

  TLLM_INLINE void write() const {
    const int blocks = rows_.dim / kBlockChannels;
    for (int block = 0; block < blocks; ++block) {
      quantize(block);
      if (rows_.feedback == nullptr) continue;
      sync_block();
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
  using Gain = SharedRows<kBlockChannels>;  // What rounding added to each value of the current block.

  TLLM_INLINE int code_at(int row, int channel) const {
    return rows_.spare + Gain::kBytes + row * (kDim + 8) + channel;
  }

  // The scale of least squared error. Each of a row's threads tries one candidate.
  TLLM_INLINE E4m3 search_scale(int block, float amax) const {
    const int nearest = nearest_scale(amax, rows_.scale).bits, index = lesser(own_channel(), kScaleCandidates - 1);
    const float step = to_float(candidate_scale(nearest, index)) * rows_.scale, inverse = 1 / step;
    float squares = 0;
    TLLM_UNROLL
    for (int first = 0; first < kBlockChannels; first += 4) {
      const auto x = load_shared<Floats<4>>(rows_.x.at(own_row(), block * kBlockChannels + first));
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float scaled = fabsf(x[i]) * inverse, error = scaled - round_magnitude(scaled);
        squares = fmaf(error, error, squares);
      }
    }
    const uint32_t least = reduce_lanes<1, kBlockChannels>(rank_candidate(squares * step * step, index),
                                                           [](uint32_t a, uint32_t b) { return lesser(a, b); });
    return amax == 0 ? E4m3{1} : candidate_scale(nearest, least & 15);
  }

  TLLM_INLINE void quantize(int block) const {
    const int row = own_row(), channel = block * kBlockChannels + own_channel();
    const float x = rows_.x.get(row, channel), amax = max_lanes<1, kBlockChannels>(fabsf(x));
    const E4m3 scale = rows_.search ? search_scale(block, amax) : nearest_scale(amax, rows_.scale);
    const float step = to_float(scale) * rows_.scale, scaled = x / step, magnitude = round_magnitude(fabsf(scaled));
    const uint32_t code = encode_magnitude<1, 1>(magnitude, kE2m1Max) | (scaled < 0 ? 8 : 0);
    store_shared(code_at(row, channel), static_cast<uint8_t>(code));
    gain_.set(row, own_channel(), (scaled < 0 ? -magnitude : magnitude) * step - x);
    const Slot slot = rows_.slot(row);
    if (slot.tile && own_channel() == 0) tile_scales(slot.tile, rows_.dim, block)[slot.token] = scale;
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
};

struct Nvfp4Format {
  using Element = Fp16;
  template <int kTiles>
  using Span = Nvfp4Span<kTiles>;
  static constexpr int kDecodeTiles = 2;
  static TLLM_INLINE void write(const NewRows& rows) { Nvfp4Writer(rows).write(); }
};

}  // namespace tllm::gpu
