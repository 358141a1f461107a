// What stands in for one group of keys. mindiesd/sparse/clustered/summaries.py gives the formula.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd.h"

namespace mindiesd::cpu {
namespace {

// Lanes past the head size are zero.
template <typename T>
MINDIESD_INLINE Vec load_part(const T* row, int vec, int dim) {
  if (vec * kLanes >= dim) return Vec{};
  return (vec + 1) * kLanes <= dim ? load(row + vec * kLanes) : load_first(row + vec * kLanes, dim - vec * kLanes);
}

// Hands `use(row, vec, product)` each vector of a * b. Rows come in fours and vectors in pairs.
template <bool kIsUpperTriangle, typename Use>
MINDIESD_INLINE void multiply(const float* a, int row_step, int depth_step, const Vec* b, int rows, int depth, int vecs,
                              Use use) {
  for (int v = 0; v < vecs; v += 2) {
    const int terms = kIsUpperTriangle ? smaller(depth, (v + 2) * kLanes) : depth;
    for (int row = 0; row < rows; row += 4) {
      Vec sums[4][2] = {};
#pragma GCC unroll 2
      for (int i = 0; i < terms; ++i) {
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) {
          const Vec factor = splat(a[(row + r) * row_step + i * depth_step]);
          sums[r][0] += factor * b[i * vecs + v];
          sums[r][1] += factor * b[i * vecs + v + 1];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) use(row + i / 2, v + i % 2, sums[i / 2][i % 2]);
    }
  }
}

// Writes the tokens' mean, and their offsets from it as whole fours of rows.
template <typename T>
void centre(Rows tokens, int count, int dim, int vecs, void* mean, Vec* offsets) {
  Vec sum[kMaxHeadDim / kLanes];
  for (int v = 0; v < vecs; ++v) {
    Vec total{};
    for (int i = 0; i < count; ++i)
      total += offsets[i * vecs + v] = load_part(static_cast<const T*>(tokens.data) + i * tokens.stride, v, dim);
    sum[v] = total / static_cast<float>(count);
    for (int i = 0; i < round_up(count, 4); ++i)
      offsets[i * vecs + v] = i < count ? offsets[i * vecs + v] - sum[v] : Vec{};
  }
  convert_row(static_cast<T*>(mean), reinterpret_cast<const float*>(sum), dim);
}

template <typename T>
void summarise(const Group& group, void* scratch) {
  const int dim = group.dim, width = padded_dim(dim), vecs = width / kLanes;
  Vec *keys = static_cast<Vec*>(scratch), *values = keys + kMaxGroup * vecs;
  centre<T>(group.key, group.keys, dim, vecs, group.key_mean, keys);
  centre<T>(group.value, group.keys, dim, vecs, group.value_mean, values);

  const float* offsets = reinterpret_cast<const float*>(keys);
  Vec squares{};
  multiply<true>(offsets, width, 1, reinterpret_cast<const Vec*>(group.metric), group.keys, dim, vecs,
                 [&](int row, int v, Vec product) { squares += product * keys[row * vecs + v]; });
  const float mean_square = sum_lanes(squares) * group.scale * group.scale / group.keys;
  const float variance = mean_square < 0 ? 0 : mean_square;
  const float root = __builtin_sqrtf(1 + variance / kVarianceUnit), share = 1 / root;
  *group.bias = __builtin_logf(group.keys) + kBiasGain * (root - 1);
  Vec spread[2] = {};
  for (int i = 0; i < group.free_keys * vecs; i += 2) {
    for (int j = 0; j < 2; ++j) spread[j] += values[i + j] * values[i + j];
  }
  *group.harm =
      __builtin_powf(variance, kVariancePower) * __builtin_sqrtf(sum_lanes(spread[0] + spread[1]) / group.keys);

  Vec* covariance = reinterpret_cast<Vec*>(group.covariance);
  multiply<false>(offsets, 1, width, values, dim, group.free_keys, vecs,
                  [&](int row, int v, Vec product) { covariance[row * vecs + v] += product * share; });
}

}  // namespace
}  // namespace mindiesd::cpu
