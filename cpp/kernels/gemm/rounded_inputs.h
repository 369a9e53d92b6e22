// Inputs rounded to int8 in blocks, for dot products with integer codes.
#pragma once

#include "kernels/gemm/integer_product.h"

namespace tllm::TLLM_PATH {

// An input is step * its byte.
template <int kColumns>
struct RoundedInputs {
  uint32_t bytes[kColumns / 4];  // For each 8 columns: the even ones, and then the odd ones.
  uint32_t start;                // An accumulator's first value, which takes the codes' bias out again.
  float step;
  float sum;
};

// What is added to a code before its dot product, which needs it positive.
TLLM_INLINE int code_bias(WeightElement element) {
  if (element == WeightElement::kInt8 && kWideAccumulator) return kSignedCodes ? 0 : 128;
  return element == WeightElement::kInt6 ? 32 : element == WeightElement::kInt5 ? 16 : kCodeBias;
}

// The most columns whose products fit the halves of a 16-bit accumulator: columns / 2 * 127 * |code| < 2^15.
TLLM_INLINE int columns_that_fit(WeightElement element) {
  if (kWideAccumulator || element == WeightElement::kInt4 || element == WeightElement::kInt8) return 64;
  return element == WeightElement::kUint5 || element == WeightElement::kInt6 ? 16 : 32;
}

// Calls f(columns), with the inputs that share a step as a constant. False if the block does not run this way.
template <class Function>
TLLM_INLINE bool with_rounded_inputs(const PackedParams& p, const TokenBlock& block, Function f) {
  const int64_t sizes = p.in_features | p.group_size | columns_that_fit(p.element);
  if (!p.rounds_inputs || p.element == WeightElement::kE4m3 || sizes % 16) return false;
  if (p.element == WeightElement::kInt8 && block.count <= 2) return false;  // Floats are faster for so few.
  if (sizes % 64 == 0) {
    f(std::integral_constant<int, 64>());
  } else if (sizes % 32 == 0) {
    f(std::integral_constant<int, 32>());
  } else {
    f(std::integral_constant<int, 16>());
  }
  return true;
}

template <int kColumns>
void round_inputs(const float* x, int64_t count, int bias, RoundedInputs<kColumns>* out) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with it has the rounded number in its lowest bits.
  for (const float* end = x + count; x < end; x += kColumns, ++out) {
    const float step = greater(max_magnitude(x, kColumns), 0x1p-100f) / 127;
    float shifted[kColumns];
    Floats total = splat(0);
    TLLM_UNROLL
    for (int i = 0; i < kColumns; i += kLanes) {
      const Floats rounded = fma(load(x + i), splat(1 / step), splat(kRounder));
      store(shifted + i, rounded);
      total = total + (rounded - splat(kRounder));
    }
    uint8_t bytes[kColumns];
    for (int i = 0; i < kColumns; ++i) bytes[i] = static_cast<uint8_t>(bit_cast<uint32_t>(shifted[i]));
    uint64_t eights[kColumns / 8];
    memcpy(eights, bytes, sizeof bytes);
    for (uint64_t& each : eights) {
      uint64_t swapped = (each ^ each >> 8) & 0x0000FF000000FF00;
      each ^= swapped | swapped << 8;
      swapped = (each ^ each >> 16) & 0x00000000FFFF0000;
      each ^= swapped | swapped << 16;
    }
    memcpy(out->bytes, eights, sizeof eights);

    const auto start = [&](float inputs) {
      return accumulator_word(-bias * static_cast<int16_t>(bit_cast<uint32_t>(inputs + kRounder)));
    };
    const float whole = sum(total);
    if constexpr (kWideAccumulator) {
      out->start = start(whole);
    } else {  // The low half gets the first four of each 8 columns. It may wrap on the way to its total.
      float lanes[kLanes], first = 0;
      store(lanes, total);
      for (int i = 0; i < kLanes / 2; ++i) first += lanes[i / 4 * 8 + i % 4];
      out->start = start(first) | start(whole - first) << 16;
    }
    out->step = step + whole * 0, out->sum = whole * step;  // So an input that is not finite reaches the result.
  }
}

}  // namespace tllm::TLLM_PATH
