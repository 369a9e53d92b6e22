// Unpacks the codes of an NVFP4 tile, which nvfp4.h describes, into vectors.
#pragma once

#include "kernels/nvfp4_kv/cpu/span.h"
#include "kernels/nvfp4_kv/nvfp4.h"

namespace tllm::TLLM_PATH::nvfp4 {

constexpr int kBytesPerToken = 9;  // In one block, with its scale.

// Twice each E2M1 value, plus kBias.
template <int kBias>
struct CodeTable {
  int8_t at[16] = {};
  constexpr CodeTable() {
    for (int i = 0; i < 16; ++i) at[i] = static_cast<int8_t>(kE2m1Doubled[i] + kBias);
  }
};

// Codes 4 * quad to 4 * quad + 3 of words [word, word + kLanes) of a block, through a CodeTable.
template <int kBias>
TLLM_INLINE Words unpack(const uint8_t* block, int word, int quad) {
  static constexpr CodeTable<kBias> kTable;
  const Words packed = load_words(block + quad / 2 * kHalfBytes + word * 4);
  return quad % 2 ? lookup_nibbles<4>(kTable.at, packed) : lookup_nibbles<0>(kTable.at, packed);
}

// Calls put(i, twice the value of code i) for the 16 codes of words [word, word + kLanes) of a block.
template <class Put>
TLLM_INLINE void for_each_code(const uint8_t* block, int word, Put put) {
  TLLM_UNROLL
  for (int quad = 0; quad < 4; ++quad) {
    const Words codes = unpack<kValueBias>(block, word, quad), start = splat_word(accumulator_word(-kValueBias));
    TLLM_UNROLL
    for (int i = 0; i < 4; ++i) put(4 * quad + i, dot_total(dot_values(start, splat_word(1u << (8 * i)), codes)));
  }
}

// What turns a doubled code times a loaded scale into a value.
constexpr float kCodeFactor = kE4m3ShiftFactor / 2;

}  // namespace tllm::TLLM_PATH::nvfp4
