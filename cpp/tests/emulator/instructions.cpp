// So that the emulator cannot share a mistake with the kernels, fragment layouts come from CuTe's traits and number
// conversions from the CUDA headers.
#include "tests/emulator/instructions.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>

#include <array>
#include <cstring>
#include <cute/tensor.hpp>

namespace emulator {
namespace {

// index[lane][value]: where a CuTe thread-value layout puts each element. `step` skips the bits within an element.
template <int kValues>
struct Fragment {
  int index[kLanes][kValues];

  template <class Layout>
  explicit Fragment(Layout layout, int step = 1) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int v = 0; v < kValues; ++v) index[lane][v] = layout(lane, v * step) / step;
    }
  }
};

uint16_t half_at(const uint32_t* words, int i) { return words[i / 2] >> 16 * (i % 2); }

void set_half(uint32_t* words, int i, uint16_t x) {
  words[i / 2] = i % 2 ? (words[i / 2] & 0xFFFFu) | uint32_t{x} << 16 : (words[i / 2] & 0xFFFF0000u) | x;
}

float as_float(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

template <class Atom, class Element>
void mma(Registers* const lanes[kLanes], Element element) {
  using Traits = cute::MMA_Traits<Atom>;
  constexpr int kDepth = cute::size<2>(typename Traits::Shape_MNK{});
  static const Fragment<kDepth / 2> a_at{typename Traits::ALayout{}};
  static const Fragment<kDepth / 4> b_at{typename Traits::BLayout{}};
  static const Fragment<4> c_at{typename Traits::CLayout{}};
  float a[kDepth * 16], b[kDepth * 8], c[8 * 16];  // CuTe's matrices are column-major.
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint32_t* x = lanes[lane]->at;
    for (int v = 0; v < 4; ++v) c[c_at.index[lane][v]] = as_float(x[v]);
    for (int v = 0; v < kDepth / 2; ++v) a[a_at.index[lane][v]] = element(x + 4, v);
    for (int v = 0; v < kDepth / 4; ++v) b[b_at.index[lane][v]] = element(x + 8, v);
  }
  for (int n = 0; n < 8; ++n) {
    for (int k = 0; k < kDepth; ++k) {
      for (int m = 0; m < 16; ++m) c[n * 16 + m] += a[k * 16 + m] * b[k * 8 + n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int v = 0; v < 4; ++v) std::memcpy(&lanes[lane]->at[v], &c[c_at.index[lane][v]], sizeof(float));
  }
}

// Moves kValues 16-bit elements of each lane from one layout to another.
template <int kValues, class From, class To>
void rearrange(Registers* const lanes[kLanes]) {
  static const Fragment<kValues> from{From{}, 16}, to{To{}, 16};
  uint16_t elements[kLanes * kValues];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int v = 0; v < kValues; ++v) elements[from.index[lane][v]] = half_at(lanes[lane]->at, v);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int v = 0; v < kValues; ++v) set_half(lanes[lane]->at, v, elements[to.index[lane][v]]);
  }
}

template <class Atom>
using Source = typename cute::Copy_Traits<Atom>::SrcLayout;
template <class Atom>
using Target = typename cute::Copy_Traits<Atom>::DstLayout;

const auto kFp16Values = [] {
  std::array<float, 1 << 16> values;
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = __half2float(__half(__half_raw{uint16_t(bits)}));
  return values;
}();

}  // namespace

float from_fp16(uint16_t bits) { return kFp16Values[bits]; }
uint16_t to_fp16(float x) { return __half_raw(__float2half_rn(x)).x; }
uint16_t to_bf16(float x) { return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; }

uint32_t from_e2m1_pair(uint8_t codes) {
  const __half2_raw pair = __nv_cvt_fp4x2_to_halfraw2(codes, __NV_E2M1);
  return pair.x | uint32_t{pair.y} << 16;
}

void execute(Op op, Registers* const lanes[kLanes]) {
  using namespace cute;
  switch (op) {
    case Op::kAny: {
      uint32_t any = 0;
      for (int lane = 0; lane < kLanes; ++lane) any |= lanes[lane]->at[0];
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane]->at[0] = any;
      return;
    }
    case Op::kShuffle: {
      uint32_t offered[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) offered[lane] = lanes[lane]->at[0];
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane]->at[0] = offered[lanes[lane]->at[1] % kLanes];
      return;
    }
    case Op::kLoadMatrices:
      return rearrange<8, Source<SM75_U32x4_LDSM_N>, Target<SM75_U32x4_LDSM_N>>(lanes);
    case Op::kLoadMatricesTransposed:
      return rearrange<8, Source<SM75_U16x8_LDSM_T>, Target<SM75_U16x8_LDSM_T>>(lanes);
    case Op::kTranspose:  // From what a plain load of a matrix gives to what a transposing one would.
      return rearrange<2, Target<SM75_U32x1_LDSM_N>, Target<SM75_U16x2_LDSM_T>>(lanes);
    case Op::kMmaFp16:
      return mma<SM80_16x8x16_F32F16F16F32_TN>(lanes, [](auto* x, int i) { return from_fp16(half_at(x, i)); });
    case Op::kMmaBf16:
      return mma<SM80_16x8x16_F32BF16BF16F32_TN>(lanes, [](auto* x, int i) { return as_float(half_at(x, i) << 16); });
    case Op::kMmaTf32:
      return mma<SM80_16x8x8_F32TF32TF32F32_TN>(lanes, [](auto* x, int i) { return as_float(x[i] & 0xFFFFE000u); });
    default:
      return;
  }
}

}  // namespace emulator
