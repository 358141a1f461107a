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
  if (vec * kLanes >= dim) return Vec{};
  return (vec + 1) * kLanes <= dim ? load(row + vec * kLanes) : load_first(row + vec * kLanes, dim - vec * kLanes);
}

// Lane i gets the sum of the lanes of vector i.
template <uint32_t kStep = 1>
MINDIESD_INLINE Vec sum_each(Vec* vectors) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; i += 2 * kStep) {
    const Vec low = vectors[i], high = vectors[i + kStep];
    const auto is_high = (lane_numbers() & kStep) != 0;
    vectors[i] = (is_high ? high : low) + exchange<kStep>(is_high ? low : high);
  }
  if constexpr (2 * kStep < kLanes) return sum_each<2 * kStep>(vectors);
  return vectors[0];
}

// out[i] = row(i) . direction. It takes kLanes rows at a time, which hides the latency and shares the sums over lanes.
template <typename Row>
MINDIESD_INLINE void dot_rows(Row row, int64_t count, const Vec* direction, int dim, float* out) {
  for (int64_t first = 0; first < count; first += kLanes) {
    const int present = count - first < kLanes ? count - first : kLanes;
    decltype(row(0)) rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = row(first + smaller(i, present - 1));
    Vec sums[kLanes] = {};
    for (int v = 0; v < dim / kLanes; ++v) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) sums[i] += load(rows[i] + v * kLanes) * direction[v];
    }
    Vec total = sum_each(sums);
    for (int d = dim - dim % kLanes; d < dim; ++d) {
      float column[kLanes];
      for (int i = 0; i < kLanes; ++i) column[i] = load_first(rows[i] + d, 1)[0];
      total += load(column) * direction[d / kLanes][d % kLanes];
    }
    present == kLanes ? store(out + first, total) : store_first(out + first, total, present);
  }
}

// Evenly spaced tokens of a set, less their mean.
class TokenSample {
 public:
  template <typename T>
  TokenSample(const T* x, int64_t stride, int dim, const int32_t* tokens, int64_t count, void* scratch)
      : rows_(static_cast<Vec*>(scratch)),
        size_(count < kSampleTokens ? count : kSampleTokens),
        vecs_(round_up(dim, kAtOnce * kLanes) / kLanes) {
    TokenVector sum = {};
    for (int i = 0; i < size_; ++i) {
      const T* row = x + tokens[size_ == count ? i : (2 * i + 1) * count / (2 * kSampleTokens)] * stride;
      for (int v = 0; v < vecs_; ++v) sum[v] += rows_[i * vecs_ + v] = load_part(row, v, dim);
    }
    for (int v = 0; v < vecs_; ++v) sum[v] /= static_cast<float>(size_);
    for (int i = 0; i < size_; ++i) {
      for (int v = 0; v < vecs_; ++v) rows_[i * vecs_ + v] -= sum[v];
    }
  }

  const Vec* farthest() const {
    int best = 0;
    float greatest = 0;
    for (int i = 0; i < size_; ++i) {
      Vec squares{};
      for (int v = 0; v < vecs_; ++v) squares += rows_[i * vecs_ + v] * rows_[i * vecs_ + v];
      if (const float distance = sum_lanes(squares); distance > greatest) best = i, greatest = distance;
    }
    return rows_ + best * vecs_;
  }

  // Of the tokens on the direction's positive side. It points from the other side's mean to theirs.
  void sum_one_side(const Vec* direction, Vec* sum) const {
    float places[kSampleTokens];
    dot_rows([&](int64_t i) { return reinterpret_cast<const float*>(rows_ + i * vecs_); }, size_, direction,
             vecs_ * kLanes, places);
    const Vec* chosen[kSampleTokens];
    int count = 0;
    for (int i = 0; i < size_; ++i) {
      chosen[count] = rows_ + i * vecs_;
      count += places[i] > 0;
    }
    for (int v = 0; v < vecs_; v += kAtOnce) {
      Vec sums[kAtOnce] = {};
      for (int i = 0; i < count; ++i) {
        for (int j = 0; j < kAtOnce; ++j) sums[j] += chosen[i][v + j];
      }
      for (int j = 0; j < kAtOnce; ++j) sum[v + j] = sums[j];
    }
  }

 private:
  static constexpr int kAtOnce = 4;  // vectors summed in registers; the rows are padded to a multiple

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
    dot_rows([&](int64_t d) { return metric + d * dim; }, dim, sum, dim, reinterpret_cast<float*>(direction));
  }
  dot_rows([&](int64_t i) { return data + tokens[i] * x.stride; }, count, direction, dim, out);
}

}  // namespace
}  // namespace mindiesd::cpu
