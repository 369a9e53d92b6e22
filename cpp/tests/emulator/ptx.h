// The twin of cpp/kernels/nvfp4_kv/cuda/ptx.h, through which a host compiler builds the CUDA kernels for the emulator.
#pragma once

#include "common/compiler.h"

// Speed matters less here than the time to compile.
#undef TLLM_UNROLL
#define TLLM_UNROLL
#define TLLM_UNROLL_BY(count)
#define TLLM_ROLLED

#include "kernels/nvfp4_kv/cuda/words.h"
#include "tests/emulator/runtime.h"

#define TLLM_GLOBAL __attribute__((visibility("default")))
#define TLLM_KERNEL(name, threads, blocks_per_sm)                    \
  extern "C" {                                                       \
  TLLM_GLOBAL int name##_launch_bounds[] = {threads, blocks_per_sm}; \
  }                                                                  \
  extern "C" TLLM_GLOBAL void name(const Params& params)

namespace tllm::gpu {

using emulator::block_index;
using emulator::commit_copies;
using emulator::Op;
using emulator::Site;
using emulator::thread_index;

constexpr bool kHardwareFp4 = TLLM_HARDWARE_FP4;

inline emulator::Registers meet(Op op, emulator::Registers registers = {}) {
  emulator::meet(op, registers);
  return registers;
}

inline int fresh_thread_index() { return thread_index(); }
inline void sync_block() { meet(Op::kSyncBlock); }
inline void sync_warp() { meet(Op::kSyncWarp); }
inline bool any_lane(bool x) { return meet(Op::kAny, {{x}}).at[0]; }
inline uint32_t from_lane(uint32_t x, int lane) { return meet(Op::kShuffle, {{x, uint32_t(lane)}}).at[0]; }
inline uint32_t from_lane_xor(uint32_t x, int mask) { return from_lane(x, thread_index() ^ mask); }

template <class T>
T load_shared(int at, Site site = {}) {
  return *reinterpret_cast<const T*>(emulator::shared(at, sizeof(T), site));
}
template <class T>
void store_shared(int at, T x, Site site = {}) {
  *reinterpret_cast<T*>(emulator::shared(at, sizeof(T), site)) = x;
}

inline Floats<2> load_constant(const Floats<2>* from) { return *from; }
inline void prefetch(const void* line) { static_cast<void>(*static_cast<const volatile char*>(line)); }

inline void replace_bits(uint32_t* word, uint32_t mask, uint32_t bits) {
  __atomic_fetch_and(word, ~mask, __ATOMIC_RELAXED);
  __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

// Until the copy lands, its target holds neither the old bytes nor the new.
inline void copy_async(int to, const void* from, bool valid, Site site = {}) {
  const Words<4> data = valid ? *static_cast<const Words<4>*>(from) : Words<4>{};
  *reinterpret_cast<Words<4>*>(emulator::shared(to, 16, site, valid ? from : nullptr)) = {{~0u, ~0u, ~0u, ~0u}};
  emulator::start_copy({to, {data[0], data[1], data[2], data[3]}});
}
template <int kPending>
void wait_copies() {
  for (emulator::Copy copy; emulator::finish_copy(kPending, copy);) {
    store_shared(copy.to, Words<4>{{copy.data[0], copy.data[1], copy.data[2], copy.data[3]}}, {nullptr, 0});
  }
}

inline Words<4> exchange_rows(Op op, Words<4> row) {
  const emulator::Registers x = meet(op, {{row[0], row[1], row[2], row[3]}});
  return {{x.at[0], x.at[1], x.at[2], x.at[3]}};
}
inline Words<4> load_matrices(int row, Site site = {}) {
  return exchange_rows(Op::kLoadMatrices, load_shared<Words<4>>(row, site));
}
inline Words<4> load_matrices_transposed(int row, Site site = {}) {
  return exchange_rows(Op::kLoadMatricesTransposed, load_shared<Words<4>>(row, site));
}
inline uint32_t transpose_matrix(uint32_t x) { return meet(Op::kTranspose, {{x}}).at[0]; }

constexpr Op mma_of(Fp16) { return Op::kMmaFp16; }
constexpr Op mma_of(Bf16) { return Op::kMmaBf16; }
constexpr Op mma_of(Tf32) { return Op::kMmaTf32; }

template <class Element>
void mma(Element element, Floats<4>& c, Words<4> a, uint32_t b0, uint32_t b1) {
  const auto sums = bit_cast<Words<4>>(c);
  const auto x = meet(mma_of(element), {{sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b0, b1}});
  for (int i = 0; i < 4; ++i) c[i] = bit_cast<float>(x.at[i]);
}

inline uint32_t make_pair(Fp16, float low, float high) {
  return emulator::to_fp16(low) | uint32_t{emulator::to_fp16(high)} << 16;
}
inline uint32_t make_pair(Bf16, float low, float high) {
  return emulator::to_bf16(low) | uint32_t{emulator::to_bf16(high)} << 16;
}
inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  using emulator::from_fp16;
  return make_pair(Fp16{}, from_fp16(a) * from_fp16(b), from_fp16(a >> 16) * from_fp16(b >> 16));
}
template <int kHalf>
uint32_t repeat_half(uint32_t x) {
  return (x >> 16 * kHalf & 0xFFFF) * 0x10001;
}

inline Words<4> convert_e2m1(uint32_t codes) {
  Words<4> x;
  for (int i = 0; i < 4; ++i) x[i] = emulator::from_e2m1_pair(codes >> 8 * i);
  return x;
}

inline uint32_t pick_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t x = 0;
  for (int i = 0; i < 4; ++i) x |= ((uint64_t{b} << 32 | a) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return x;
}
inline uint32_t pick_bits(uint32_t a, uint32_t b, uint32_t mask) { return (a & mask) | (b & ~mask); }

inline float add_rounding_up(float a, float b) {
  const float sum = a + b, of_b = sum - a, lost = (a - (sum - of_b)) + (b - of_b);
  return lost > 0 ? nextafterf(sum, INFINITY) : sum;
}

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float fast_exp2(float x) { return flushed(exp2f(x)); }
inline float fast_log2(float x) { return log2f(flushed(x)); }
inline float fast_inverse(float x) { return flushed(1 / flushed(x)); }

}  // namespace tllm::gpu
