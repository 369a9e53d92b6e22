// The few compiler extensions that the kernels use.
#pragma once

#if defined(_MSC_VER) && !defined(__clang__)
#define TLLM_INLINE __forceinline
#define TLLM_LAMBDA
#define TLLM_UNROLL
#else
#define TLLM_INLINE inline __attribute__((always_inline))
#define TLLM_LAMBDA __attribute__((always_inline))
#define TLLM_UNROLL _Pragma("GCC unroll 16")
#endif
