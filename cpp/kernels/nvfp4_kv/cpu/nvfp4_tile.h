// An NVFP4 tile: codes as [block][half][16 words], then E4M3 scales as [block][16 tokens].
//
// Keys have a word for each token, and a half is 8 channels. Values have a word for each channel, and a half
// is 8 tokens. Either way a word's low nibbles hold the first four and its high nibbles the next four, so the
// dimension that a product sums over lies inside the words, whatever the vector width.
#pragma once

#include "kernels/nvfp4_kv/cpu/span.h"

namespace tllm::TLLM_PATH::nvfp4 {

constexpr int kHalfBytes = 64;
constexpr int kBlockBytes = 2 * kHalfBytes;

TLLM_INLINE E4m3* scales(uint8_t* tile, int dim, int block) {
  return reinterpret_cast<E4m3*>(tile + dim / kBlockChannels * kBlockBytes + block * kTileTokens);
}

// Sets code `inner` (of 16) of word `word` in a block.
TLLM_INLINE void set_code(uint8_t* block, int word, int inner, uint8_t code) {
  uint8_t& byte = block[inner / 8 * kHalfBytes + word * 4 + inner % 4];
  byte = static_cast<uint8_t>(inner & 4 ? (byte & 0x0F) | code << 4 : (byte & 0xF0) | code);
}

// Twice each E2M1 value, plus kBias.
template <int kBias>
struct CodeTable {
  int8_t at[16] = {};
  constexpr CodeTable() {
    for (int i = 0; i < 16; ++i) at[i] = static_cast<int8_t>(kE2m1Doubled[i] + kBias);
  }
};

// Decodes words [word, word + kLanes) of a block: quads[i] gets their codes 4i to 4i + 3, as a CodeTable.
template <int kBias>
TLLM_INLINE void unpack(const uint8_t* block, int word, Words* quads) {
  static constexpr CodeTable<kBias> kTable;
  TLLM_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Words packed = load_words(block + half * kHalfBytes + word * 4);
    quads[2 * half] = lookup_nibbles<0>(kTable.at, packed);
    quads[2 * half + 1] = lookup_nibbles<4>(kTable.at, packed);
  }
}

// Twice the value of code `inner` in each word that `unpack<kValueBias>` decoded.
TLLM_INLINE Floats code_at(const Words* quads, int inner) {
  const Words pick = splat_word(1u << (8 * (inner % 4)));
  return dot_total(dot_values(splat_word(accumulator_word(-kValueBias)), pick, quads[inner / 4]));
}

// What turns a doubled code times a loaded scale into a value.
constexpr float kCodeFactor = kE4m3ShiftFactor / 2;

}  // namespace tllm::TLLM_PATH::nvfp4
