// Multiplies 16 rows in shared memory by a head's matrix, and takes outputs back out of the stored basis.
#pragma once

#include "kernels/nvfp4_kv/cuda/call.h"

namespace tllm::gpu {

constexpr int kRows = 16;

// 16 rows of floats. The padding puts neighbouring rows in opposite halves of the banks.
template <int kWidth>
struct SharedRows {
  static constexpr int kStride = 4 * (kWidth % 32 ? kWidth : kWidth + 16);
  static constexpr int kBytes = kRows * kStride;
  int start;

  TLLM_INLINE int at(int row, int channel) const { return start + row * kStride + 4 * channel; }
  TLLM_INLINE float get(int row, int channel) const { return load_shared<float>(at(row, channel)); }
  TLLM_INLINE void set(int row, int channel, float x) const { store_shared(at(row, channel), x); }
};
using HeadRows = SharedRows<kDim>;

// A warp's 16 rows of one block: a lane has channels 4t to 4t + 3 of rows g and g + 8.
struct RowBlock {
  Floats<4> half[2];

  template <class Rows>
  static TLLM_INLINE RowBlock load(Rows rows, int block) {
    return {{load_shared<Floats<4>>(at(rows, block, 0)), load_shared<Floats<4>>(at(rows, block, 1))}};
  }
  template <class Rows>
  TLLM_INLINE void store(Rows rows, int block) const {
    store_shared(at(rows, block, 0), half[0]), store_shared(at(rows, block, 1), half[1]);
  }
  template <class Rows>
  static TLLM_INLINE int at(Rows rows, int block, int h) {
    return rows.at(lane_row() + 8 * h, block * kBlockChannels + 4 * lane_column());
  }
};

// A float as the sum of two TF32 numbers. Three of the four partial products give nearly float32's precision.
struct Split {
  uint32_t high, low;
  TLLM_INLINE Split(float x) : high(bit_cast<uint32_t>(x) & 0xFFFFE000u) {
    low = bit_cast<uint32_t>(x - bit_cast<float>(high));
  }
};

// Returns `start` + rows[16, 16 × blocks] × 16 columns of a matrix whose rows are `stride` floats apart.
template <int kWidth>
TLLM_INLINE RowBlock add_product(RowBlock start, SharedRows<kWidth> rows, int blocks, const float* columns,
                                 int stride) {
  constexpr int kBatch = lesser(kWidth / kBlockChannels, 4);  // Blocks whose loads are in flight together.
  // Product n gives the channels 2 × column + n, so that each lane loads and ends up with neighbours.
  Floats<4> sums[2];
  TLLM_UNROLL
  for (int i = 0; i < 8; ++i) sums[i % 2][i / 2] = start.half[i / 4][i % 4];
  columns += 4 * lane_column() * stride + 2 * lane_row();
  for (int first = 0; first < blocks; first += kBatch) {
    Floats<2> matrix[kBatch][4];
    TLLM_UNROLL
    for (int i = 0; i < kBatch * 4; ++i) {
      const int row = lesser(first + i / 4, blocks - 1) * kBlockChannels + i % 4;
      matrix[i / 4][i % 4] = load_constant(reinterpret_cast<const Floats<2>*>(columns + row * stride));
    }
    TLLM_UNROLL
    for (int b = 0; b < kBatch; ++b) {
      if (first + b >= blocks) break;
      const RowBlock x = RowBlock::load(rows, first + b);
      TLLM_UNROLL
      for (int k = 0; k < 4; k += 2) {
        const Split a[4] = {x.half[0][k], x.half[1][k], x.half[0][k + 1], x.half[1][k + 1]};
        const Words<4> high{{a[0].high, a[1].high, a[2].high, a[3].high}},
            low{{a[0].low, a[1].low, a[2].low, a[3].low}};
        TLLM_UNROLL
        for (int n = 0; n < 2; ++n) {
          const Split b0 = matrix[b][k][n], b1 = matrix[b][k + 1][n];
          mma(Tf32{}, sums[n], low, b0.high, b1.high);
          mma(Tf32{}, sums[n], high, b0.low, b1.low);
          mma(Tf32{}, sums[n], high, b0.high, b1.high);
        }
      }
    }
  }
  TLLM_UNROLL
  for (int i = 0; i < 8; ++i) start.half[i / 4][i % 4] = sums[i % 2][i / 2];
  return start;
}

// One block of rows × a head's matrix, or of the rows themselves if there is none.
TLLM_INLINE RowBlock change_basis(HeadRows rows, const float* matrix, int dim, int block) {
  if (matrix == nullptr) return RowBlock::load(rows, block);
  return add_product({}, rows, dim / kBlockChannels, matrix + block * kBlockChannels, dim);
}

// Spreads over the block's threads a hint that this matrix, if there is one, is about to be read.
template <int kThreads>
TLLM_INLINE void prefetch_matrix(const float* matrix, int dim) {
  constexpr int kLineFloats = 32;
  for (int i = thread_index() * kLineFloats; matrix && i < dim * dim; i += kThreads * kLineFloats) prefetch(matrix + i);
}

// One query head's output.
struct alignas(16) OutputRow {
  int64_t index;  // Among [tokens, heads], or negative if the row has none.
  float weight;   // What turns its weighted sum into an average.
  float share;    // The part of the softmax that a learned sink leaves to the keys.
};

TLLM_INLINE OutputRow output_row(const Call& call, int token, int head, Softmax softmax, float offset) {
  const AttentionParams& p = call.params;
  const float top = p.soft_cap > 0 ? softmax.top : softmax.top + offset;
  const float weight = fast_inverse(softmax.total + (p.sinks ? fast_exp2(p.sinks[head] * kLog2E - top) : 0));
  return {token * p.heads + head, weight, softmax.total * weight};
}

// averages: of stored values, already times their rows' weights. rows: those of fragment rows g and g + 8.
TLLM_INLINE void store_outputs(const Call& call, int kv_head, HeadRows averages, int block, const OutputRow* rows) {
  const AttentionParams& p = call.params;
  const int dim = call.value_dim, channel = block * kBlockChannels + 4 * lane_column();
  const float* mean = of_head(p.value.mean, kv_head, dim);
  RowBlock out = change_basis(averages, of_head(p.value.reader, kv_head, dim * dim), dim, block);
  TLLM_UNROLL
  for (int h = 0; h < 2; ++h) {
    if (rows[h].index < 0) continue;
    with_dtype(p.dtype, [&](auto type) {
      using T = decltype(type);
      Vector<T, 4> x;
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) {
        x[i] = from_float<T>(mean ? fmaf(mean[channel + i], rows[h].share, out.half[h][i]) : out.half[h][i]);
      }
      T* to = static_cast<T*>(p.out) + rows[h].index * p.value.dim + channel;
      if (p.value.dim % 4 == 0) {
        if (channel < p.value.dim) *reinterpret_cast<Vector<T, 4>*>(to) = x;
        return;
      }
      TLLM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (channel + i < p.value.dim) to[i] = x[i];
      }
    });
  }
}

}  // namespace tllm::gpu
