// The few compiler extensions that the kernels use.
#pragma once

#if defined(_MSC_VER) && !defined(__clang__)
#define TLLM_INLINE __forceinline
#define TLLM_UNROLL
#define TLLM_KEEP_ORDER(vector)
#else
#define TLLM_INLINE inline __attribute__((always_inline))
#define TLLM_UNROLL _Pragma("GCC unroll 16")
// Stops the compiler from regrouping a sum of x86 vectors into a tree that no longer fits the registers.
#define TLLM_KEEP_ORDER(vector) asm volatile("" : "+x"(vector))
#endif
