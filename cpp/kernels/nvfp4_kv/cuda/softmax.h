// The running softmax of decode and prefill.
#pragma once

#include "kernels/nvfp4_kv/cuda/call.h"

namespace tllm::gpu {

constexpr float kLowest = -3.4028234e38f;

TLLM_INLINE float hidden_logit() { return bit_cast<float>(0xFF800000u); }

TLLM_INLINE float soft_capped(float logit, float cap) {
  return fmaf(fast_inverse(fast_exp2(logit * (2 * kLog2E * fast_inverse(cap))) + 1), -2 * cap, cap);
}

// The weights meet the values as 16-bit floats. So `top` trails the largest logit by 14 to 15, which puts them at the
// upper end of float16's range, and spares a rescaling for each slightly larger logit.
TLLM_INLINE bool outgrows(float logit, float top) { return logit - top > 15; }

// Moves `top` up if that logit needs it, and returns the factor for all that was summed so far.
TLLM_INLINE float make_room(Softmax& softmax, float logit) {
  const float top = fmaxf(softmax.top, add_rounding_up(logit, -14));  // A huge logit rounds the difference.
  const float factor = fast_exp2(softmax.top - top);
  softmax = {top, softmax.total * factor};
  return factor;
}

// Where each token's value has a float32 scale, the weight carries it. Counting its exponent with the logit keeps that
// product in range. The floor keeps the total finite when the values are zeros.
TLLM_INLINE float exponent_of_scale(float scale) { return fast_log2(fmaxf(scale, 0x1p-64f)); }

}  // namespace tllm::gpu
