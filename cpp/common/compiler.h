// The few compiler extensions and C library names that the kernels use.
#pragma once

#if defined(__CUDACC_RTC__)  // NVRTC has no standard headers.
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#endif

#if defined(__CUDACC__)
#define TLLM_INLINE __device__ __forceinline__
#define TLLM_UNROLL _Pragma("unroll")
#elif defined(_MSC_VER) && !defined(__clang__)
#define TLLM_INLINE __forceinline
#define TLLM_UNROLL
#define TLLM_KEEP_ORDER(vector)
#else
#define TLLM_INLINE inline __attribute__((always_inline))
#define TLLM_UNROLL _Pragma("GCC unroll 16")
// Stops the compiler from regrouping a sum of x86 vectors into a tree that no longer fits the registers.
#define TLLM_KEEP_ORDER(vector) asm volatile("" : "+x"(vector))
#endif
