// The register types of the GPU instructions.
#pragma once

#include "common/number_formats.h"

namespace tllm::gpu {

// Aligned so that one instruction loads or stores it whole.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
  TLLM_INLINE T& operator[](int i) { return at[i]; }
  TLLM_INLINE const T& operator[](int i) const { return at[i]; }
};

template <int kCount>
using Words = Vector<uint32_t, kCount>;
template <int kCount>
using Floats = Vector<float, kCount>;

// A float32 of which the tensor cores read only the top 19 bits.
struct Tf32 {};

}  // namespace tllm::gpu
