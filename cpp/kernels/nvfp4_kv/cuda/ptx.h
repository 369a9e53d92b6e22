// Every GPU instruction that the kernels use, under a readable name. cpp/tests/emulator/ptx.h is its twin for CPUs.
//
// Shared memory is addressed by byte offset. In a warp, lane 4g + t is "row g, column t" of a tensor-core fragment.
#pragma once

#include "kernels/nvfp4_kv/cuda/words.h"

#define TLLM_KERNEL(name, threads, blocks_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) name(const __grid_constant__ Params params)
#define TLLM_GLOBAL __device__
#define TLLM_PRAGMA(text) _Pragma(#text)
#define TLLM_UNROLL_BY(count) TLLM_PRAGMA(unroll count)
#define TLLM_ROLLED TLLM_UNROLL_BY(1)

namespace tllm::gpu {

// Blackwell converts E2M1 in hardware, if the build is for that very architecture (sm_100a, not sm_100).
#if defined(__CUDA_ARCH_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
constexpr bool kHardwareFp4 = __CUDA_ARCH__ >= 1000;
#else
constexpr bool kHardwareFp4 = false;
#endif

extern __shared__ Words<4> shared_memory[];

TLLM_INLINE int thread_index() { return threadIdx.x; }
// The same, but the compiler keeps nothing derived from it across a loop's iterations, which spares registers.
TLLM_INLINE int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
TLLM_INLINE int block_index() { return blockIdx.x; }
TLLM_INLINE void sync_block() { __syncthreads(); }
TLLM_INLINE void sync_warp() { __syncwarp(); }
TLLM_INLINE bool any_lane(bool x) { return __any_sync(~0u, x); }
TLLM_INLINE uint32_t from_lane(uint32_t x, int lane) { return __shfl_sync(~0u, x, lane); }
TLLM_INLINE uint32_t from_lane_xor(uint32_t x, int mask) { return __shfl_xor_sync(~0u, x, mask); }

template <class T>
TLLM_INLINE T load_shared(int at) {
  return *reinterpret_cast<const T*>(reinterpret_cast<const uint8_t*>(shared_memory) + at);
}
template <class T>
TLLM_INLINE void store_shared(int at, T x) {
  *reinterpret_cast<T*>(reinterpret_cast<uint8_t*>(shared_memory) + at) = x;
}
TLLM_INLINE uint32_t shared_address(int at) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + at;
}

// For memory that no thread of this launch writes.
TLLM_INLINE Floats<2> load_constant(const Floats<2>* from) {
  const float2 x = __ldg(reinterpret_cast<const float2*>(from));
  return {{x.x, x.y}};
}
TLLM_INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Replaces the bits under `mask`, while other threads replace others.
TLLM_INLINE void replace_bits(uint32_t* word, uint32_t mask, uint32_t bits) {
  atomicAnd(word, ~mask);
  atomicOr(word, bits);
}

// Starts copying 16 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
TLLM_INLINE void copy_async(int to, const void* from, bool valid) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(uint32_t{valid}));
}
TLLM_INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }
// Waits for this thread's copies, but for those of its latest kPending commits.
template <int kPending>
TLLM_INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m.
TLLM_INLINE Words<4> load_matrices(int row) {
  Words<4> x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared_address(row)));
  return x;
}
TLLM_INLINE Words<4> load_matrices_transposed(int row) {
  Words<4> x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared_address(row)));
  return x;
}
TLLM_INLINE uint32_t transpose_matrix(uint32_t x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
  return x;
}

// c[16x8] += a[16xK] b[Kx8], with K = 16 for the 16-bit types and 8 for TF32.
#define TLLM_DEFINE_MMA(Element, shape, type)                                           \
  TLLM_INLINE void mma(Element, Floats<4>& c, Words<4> a, uint32_t b0, uint32_t b1) {   \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
  }
TLLM_DEFINE_MMA(Fp16, "m16n8k16", "f16")
TLLM_DEFINE_MMA(Bf16, "m16n8k16", "bf16")
TLLM_DEFINE_MMA(Tf32, "m16n8k8", "tf32")
#undef TLLM_DEFINE_MMA

// A "pair" is two 16-bit floats in a word.
TLLM_INLINE uint32_t make_pair(Fp16, float low, float high) {
  uint32_t x;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(x) : "f"(high), "f"(low));
  return x;
}
TLLM_INLINE uint32_t make_pair(Bf16, float low, float high) {
  uint32_t x;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(x) : "f"(high), "f"(low));
  return x;
}
TLLM_INLINE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
template <int kHalf>
TLLM_INLINE uint32_t repeat_half(uint32_t x) {
  if constexpr (kHalf == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(x));
  if constexpr (kHalf == 1) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(x));
  return x;
}

// Each byte's two E2M1 codes as a float16 pair. Only where kHardwareFp4.
TLLM_INLINE Words<4> convert_e2m1(uint32_t codes) {
  Words<4> x;
  asm("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4; cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b; "
      "cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d; }"
      : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
      : "r"(codes));
  return x;
}

// Each hex digit of `selector` picks a byte: 0 to 3 from a, 4 to 7 from b.
TLLM_INLINE uint32_t pick_bytes(uint32_t a, uint32_t b, uint32_t selector) { return __byte_perm(a, b, selector); }

// The bits of a where `mask` is set, else those of b. Left to itself the compiler spends two instructions on this.
TLLM_INLINE uint32_t pick_bits(uint32_t a, uint32_t b, uint32_t mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

TLLM_INLINE float add_rounding_up(float a, float b) { return __fadd_ru(a, b); }

TLLM_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TLLM_INLINE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TLLM_INLINE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tllm::gpu
