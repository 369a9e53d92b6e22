// The two register-tiled matrix products that all float kernels are made of.
#pragma once

#include "common/vector_math.h"

namespace tllm::TLLM_PATH {

// Vectors in 16 floats, of which every padded row is a multiple.
constexpr int kVectors16 = 16 / kLanes;

// Covers [0, count) with f(size, start), where size is a compile-time constant of at most kMax. With kHalves the only
// smaller sizes are its half, its quarter and so on, which makes less code.
template <int kMax, bool kHalves = false, class Function>
TLLM_INLINE void for_chunks(int count, Function f, int start = 0) {
  for (; start + kMax <= count; start += kMax) f(std::integral_constant<int, kMax>{}, start);
  if constexpr (kMax > 1) for_chunks<kHalves ? kMax / 2 : kMax - 1, kHalves>(count, f, start);
}

// finish(r, v, init(r, v) + the sum over k below `depth` of scalar(r, k) * vector(k, v)), for a tile that stays in
// registers.
template <int kRows, int kVectors, class Init, class Scalar, class Vector, class Finish>
TLLM_INLINE void outer_products(int depth, Init init, Scalar scalar, Vector vector, Finish finish) {
  Floats acc[kRows][kVectors];
  TLLM_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) acc[i / kVectors][i % kVectors] = init(i / kVectors, i % kVectors);
  for (int64_t k = 0; k < depth; ++k) {
    Floats b[kVectors];
    TLLM_UNROLL
    for (int v = 0; v < kVectors; ++v) b[v] = vector(k, v);
    TLLM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats a = splat(scalar(r, k));
      TLLM_UNROLL
      for (int v = 0; v < kVectors; ++v) acc[r][v] = fma(a, b[v], acc[r][v]);
    }
  }
  TLLM_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) finish(i / kVectors, i % kVectors, acc[i / kVectors][i % kVectors]);
}

// out[q * out_stride + r] = queries[q] · rows[r], for four rows, `stride` apart, of `dim` values, a multiple of kLanes.
// With kPrefetch it meanwhile prefetches as many bytes as the rows hold, from `ahead`.
template <int kQueries, bool kPrefetch = true, class T>
TLLM_INLINE void dot_four_rows(const T* rows, int64_t stride, const float* queries, int64_t dim, float* out,
                               int64_t out_stride, const void* ahead) {
  constexpr int kStepBytes = 4 * kLanes * sizeof(T);
  Floats acc[kQueries][4];
  TLLM_UNROLL
  for (int i = 0; i < kQueries * 4; ++i) acc[i / 4][i % 4] = splat(0);
  const char* next = static_cast<const char*>(ahead);
  for (int64_t d = 0; d < dim; d += kLanes, next += kStepBytes) {
    if constexpr (kPrefetch) prefetch_bytes<kStepBytes>(next);
    Floats query[kQueries];
    TLLM_UNROLL
    for (int q = 0; q < kQueries; ++q) query[q] = load(queries + q * dim + d);
    TLLM_UNROLL
    for (int r = 0; r < 4; ++r) {
      const Floats row = load(rows + r * stride + d);
      TLLM_UNROLL
      for (int q = 0; q < kQueries; ++q) acc[q][r] = fma(row, query[q], acc[q][r]);
    }
  }
  TLLM_UNROLL
  for (int q = 0; q < kQueries; ++q) store_sums(out + q * out_stride, acc[q][0], acc[q][1], acc[q][2], acc[q][3]);
}

// Covers a product of `rows` rows and `vectors` vectors with f(height, row, width, vector). Fewer rows get wider tiles,
// since it takes eight independent sums to keep the multipliers busy.
template <class Function>
TLLM_INLINE void for_tiles(int rows, int vectors, Function f) {
  for_chunks<4>(rows, [&](auto height, int row) {
    constexpr int kWidth = height == 1 ? 8 : height == 2 ? 4 : 2;
    for_chunks<kWidth, true>(vectors, [&](auto width, int vector) { f(height, row, width, vector); });
  });
}

// out += rows × matrix, for 16 rows of the matrix. rows: [count, 16], `rows_stride` apart. matrix: [16, columns] and
// out: [count, columns], both `stride` apart. columns is a multiple of 16. It prefetches the matrix's next 16 rows.
inline void add_product(const float* rows, int64_t rows_stride, int count, const float* matrix, int columns,
                        int64_t stride, float* out) {
  for_tiles(count, columns / kLanes, [=](auto height, int row, auto width, int vector) {
    const float *left = rows + row * rows_stride, *right = matrix + vector * kLanes;
    float* tile = out + row * stride + vector * kLanes;
    outer_products<height, width>(
        16, [&](int r, int v) { return load(tile + r * stride + v * kLanes); },
        [&](int r, int64_t k) { return left[r * rows_stride + k]; },
        [&](int64_t k, int v) {
          if (v % kVectors16 == 0) prefetch(right + (k + 16) * stride + v * kLanes);
          return load(right + k * stride + v * kLanes);
        },
        [&](int r, int v, Floats x) { store(tile + r * stride + v * kLanes, x); });
  });
}

}  // namespace tllm::TLLM_PATH
