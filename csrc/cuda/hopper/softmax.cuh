// The running softmax of the two query rows that a thread shares with the three others of its quad.
#pragma once

#include <cfloat>

#include "cuda/hopper/wgmma.cuh"

namespace mindiesd::hopper {

using Scores = float[kTile / 2];

HOPPER_INLINE void mask_from(Scores& scores, int first_missing_key) {
#pragma unroll
  for (int i = 0; i < kTile / 2; ++i) {
    if (column_of(i) >= first_missing_key) scores[i] = -INFINITY;
  }
}

// Weights are 2^(score * to_log2 - offset). The offset follows the maximum lazily, so most tiles rescale nothing.
class Softmax {
 public:
  HOPPER_INLINE explicit Softmax(float scale) : to_log2_(scale * 1.44269504088896341f) {}

  // Replaces scores by weights.
  HOPPER_INLINE void weigh(Scores& scores) {
    float top[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < kTile / 2; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], scores[i]);
    top[0] = __fmul_rn(top[0], to_log2_);
    top[1] = __fmul_rn(top[1], to_log2_);
    moved_ = __any_sync(kWholeWarp, top[0] > offset_[0] + kHeadroom || top[1] > offset_[1] + kHeadroom);
    if (moved_) move_offsets(top);

    float factor = to_log2_;
    if (huge_) {
      // Round the products as the offset was rounded, or the difference could overflow the weights.
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) scores[i] = __fmul_rn(scores[i], to_log2_);
      factor = 1;
    }
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, -offset_[row_of(i)]));
      sum_[row_of(i)] += scores[i];
    }
  }

  // Brings the output so far to the offsets of the latest weights.
  template <int N>
  HOPPER_INLINE void rescale(float (&out)[N]) const {
    if (!moved_) return;
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= kept_[row_of(i)];
  }

  HOPPER_INLINE float total(int row) const {
    const float pair = sum_[row] + __shfl_xor_sync(kWholeWarp, sum_[row], 1);
    return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
  }

  HOPPER_INLINE float log_sum_exp(int row, float total) const {
    return fmaf(offset_[row], 0.693147180559945309f, logf(total));
  }

 private:
  static constexpr float kHeadroom = 8;  // weights reach 2^8, well inside float16

  HOPPER_INLINE void move_offsets(const float (&top)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float offset = fmaxf(offset_[row], top[row]);
      offset = fmaxf(offset, __shfl_xor_sync(kWholeWarp, offset, 1));
      offset = fmaxf(offset, __shfl_xor_sync(kWholeWarp, offset, 2));
      kept_[row] = fast_exp2(offset_[row] - offset);
      sum_[row] *= kept_[row];
      offset_[row] = offset;
    }
    huge_ = __any_sync(kWholeWarp, fmaxf(fabsf(offset_[0]), fabsf(offset_[1])) > 0x1p16f);
  }

  const float to_log2_;
  float offset_[2] = {-FLT_MAX, -FLT_MAX}, sum_[2] = {}, kept_[2] = {};
  bool moved_ = false, huge_ = false;
};

}  // namespace mindiesd::hopper
