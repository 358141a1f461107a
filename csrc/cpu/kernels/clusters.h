// Finds the direction that parts a set of tokens into two clusters, and projects the tokens on it.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd.h"

namespace mindiesd::cpu {
namespace {

// A token in float32. Lanes past the head size are zero.
using TokenVector = Vec[kMaxHeadDim / kLanes];

template <typename T>
MINDIESD_INLINE Vec load_part(const T* row, int vec, int dim) {
  return (vec + 1) * kLanes <= dim ? load(row + vec * kLanes) : load_first(row + vec * kLanes, dim - vec * kLanes);
}

template <typename T>
MINDIESD_INLINE float dot(const T* row, const Vec* direction, int dim) {
  Vec even{}, odd{};
  int vec = 0;
  for (; (vec + 2) * kLanes <= dim; vec += 2) {
    even += load(row + vec * kLanes) * direction[vec];
    odd += load(row + (vec + 1) * kLanes) * direction[vec + 1];
  }
  for (; vec * kLanes < dim; ++vec) even += load_part(row, vec, dim) * direction[vec];
  return sum_lanes(even + odd);
}

// Evenly spaced tokens of a set, less their mean.
class TokenSample {
 public:
  template <typename T>
  TokenSample(const T* x, int64_t stride, int dim, const int32_t* tokens, int64_t count, void* scratch)
      : rows_(static_cast<Vec*>(scratch)),
        size_(count < kSampleTokens ? count : kSampleTokens),
        vecs_(round_up(dim, kLanes) / kLanes) {
    TokenVector sum = {};
    for (int i = 0; i < size_; ++i) {
      const T* row = x + tokens[(2 * i + 1) * count / (2 * size_)] * stride;
      for (int v = 0; v < vecs_; ++v) sum[v] += rows_[i * vecs_ + v] = load_part(row, v, dim);
    }
    for (int v = 0; v < vecs_; ++v) sum[v] /= static_cast<float>(size_);
    for (int i = 0; i < size_; ++i) {
      for (int v = 0; v < vecs_; ++v) rows_[i * vecs_ + v] -= sum[v];
    }
  }

  const Vec* farthest() const {
    int best = 0;
    float distance = 0;
    for (int i = 0; i < size_; ++i) {
      if (const float own = along(i, rows_ + i * vecs_); own > distance) best = i, distance = own;
    }
    return rows_ + best * vecs_;
  }

  // Of the tokens on the direction's positive side. It points from the other side's mean to theirs.
  void sum_one_side(const Vec* direction, Vec* sum) const {
    int chosen[kSampleTokens], count = 0;
    for (int i = 0; i < size_; ++i) {
      chosen[count] = i;
      count += along(i, direction) > 0;
    }
    for (int v = 0; v < vecs_; ++v) sum[v] = Vec{};
    for (int i = 0; i < count; ++i) {
      for (int v = 0; v < vecs_; ++v) sum[v] += rows_[chosen[i] * vecs_ + v];
    }
  }

 private:
  float along(int i, const Vec* direction) const {
    return dot(reinterpret_cast<const float*>(rows_ + i * vecs_), direction, vecs_ * kLanes);
  }

  Vec* const rows_;
  const int size_, vecs_;
};

// 2-means on a sample, with distances measured by `metric`, a dense square of the head size.
template <typename T>
void project(Rows x, int dim, const int32_t* tokens, int64_t count, const float* metric, void* scratch, float* out) {
  const T* data = static_cast<const T*>(x.data);
  const TokenSample sample(data, x.stride, dim, tokens, count, scratch);
  TokenVector direction = {}, sum;
  for (int step = 0; step < kRefinements; ++step) {
    sample.sum_one_side(step == 0 ? sample.farthest() : direction, sum);
    for (int d = 0; d < dim; ++d) direction[d / kLanes][d % kLanes] = dot(metric + d * dim, sum, dim);
  }
  for (int64_t i = 0; i < count; ++i) out[i] = dot(data + tokens[i] * x.stride, direction, dim);
}

}  // namespace
}  // namespace mindiesd::cpu
