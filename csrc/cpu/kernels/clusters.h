// Finds the direction that parts a set of tokens into two clusters, and projects the tokens on it.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd.h"

namespace mindiesd::cpu {
namespace {

constexpr int kFeatureVecs = kFeatures / kLanes;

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

// Calls `use(first, sums)` with the sums over the lanes of `terms(first + i)`, for kLanes rows at a time, which hides
// the latency and shares the work. The last row fills the spare lanes.
template <typename Terms, typename Use>
MINDIESD_INLINE void sum_rows(int64_t count, Terms terms, Use use) {
  for (int64_t first = 0; first < count; first += kLanes) {
    Vec sums[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) sums[i] = terms(first + i < count ? first + i : count - 1);
    use(first, sum_each(sums));
  }
}

// One token's features in float32, in the order in which they load fastest.
struct Point {
  Vec parts[kFeatureVecs];

  template <typename T>
  static MINDIESD_INLINE Point of(const T* row) {
    Point point;
    for (int v = 0; v < kFeatureVecs; ++v) point.parts[v] = load_in_any_order(row, v);
    return point;
  }

  MINDIESD_INLINE void add(const Point& other, float factor) {
    for (int v = 0; v < kFeatureVecs; ++v) parts[v] += other.parts[v] * factor;
  }

  MINDIESD_INLINE Vec times(const Point& other) const {
    Vec sum = parts[0] * other.parts[0];
    for (int v = 1; v < kFeatureVecs; ++v) sum += parts[v] * other.parts[v];
    return sum;
  }
};

// Four sums at once hide the latency of an addition.
MINDIESD_INLINE Point weighted_sum(const Point* points, const float* weights, int count) {
  Point sums[4] = {};
  for (int first = 0; first < count; first += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      if (first + i < count) sums[i].add(points[first + i], weights[first + i]);
    }
  }
  for (int i = 1; i < 4; ++i) sums[0].add(sums[i], 1);
  return sums[0];
}

// 2-means on evenly spaced tokens, from the one that is farthest from their mean.
template <typename T>
void project(Rows features, const int32_t* tokens, int64_t count, float* out) {
  const auto point = [&](int64_t i) {
    return Point::of(static_cast<const T*>(features.data) + tokens[i] * features.stride);
  };
  const int size = count < kSampleTokens ? count : kSampleTokens;
  Point sample[kSampleTokens], total{};
  for (int i = 0; i < size; ++i) {
    sample[i] = point(size == count ? i : (2 * i + 1) * count / (2 * kSampleTokens));
    total.add(sample[i], 1);
  }
  for (int i = 0; i < size; ++i) sample[i].add(total, -1.0f / size);

  float numbers[kSampleTokens];
  sum_rows(
      size, [&](int64_t i) { return sample[i].times(sample[i]); },
      [&](int64_t first, Vec squares) { store(numbers + first, squares); });
  int farthest = 0;
  for (int i = 1; i < size; ++i) farthest = numbers[i] > numbers[farthest] ? i : farthest;

  Point direction = sample[farthest];
  for (int step = 0; step < kRefinements; ++step) {
    // The sum of one side points from the other side's mean to its own.
    sum_rows(
        size, [&](int64_t i) { return sample[i].times(direction); },
        [&](int64_t first, Vec places) { store(numbers + first, places > 0 ? splat(1) : Vec{}); });
    direction = weighted_sum(sample, numbers, size);
  }
  sum_rows(
      count, [&](int64_t i) { return point(i).times(direction); },
      [&](int64_t first, Vec places) {
        first + kLanes <= count ? store(out + first, places) : store_first(out + first, places, count - first);
      });
}

}  // namespace
}  // namespace mindiesd::cpu
