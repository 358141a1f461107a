// The running softmax of one panel of queries, with one query per vector lane.
#pragma once

#include "cpu/kernels/product.h"

namespace mindiesd::cpu {
namespace {

constexpr float kLog2E = 1.44269504088896341f;

// A scale of zero goes into the scores instead, and so does one so small that a bias over it would overflow.
inline bool is_tiny(float scale) { return __builtin_fabsf(scale) < 1e-20f; }

// What remains to be applied to the scores. The queries take the sign, so that the largest score is the heaviest.
inline float remaining_scale(float scale) { return is_tiny(scale) ? 1 : __builtin_fabsf(scale); }

template <typename Product>
struct Softmax {
  static constexpr int kPerWord = Product::kPerWord, kVecs = Product::kVecs;

  Vec top[kVecs], sum[kVecs] = {};

  Softmax() {
    for (Vec& lanes : top) lanes = splat(-__FLT_MAX__);
  }

  // Both passes come here, so that they round alike.
  static void score(const KeyTile& keys, const Bits* queries, int depth, float scale, Vec* scores, MatrixUnit unit) {
    Product::multiply(static_cast<const Word*>(keys.packed), queries, keys.keys, depth, scores, nullptr, unit);
    if (is_tiny(scale)) {
      for (int i = 0; i < keys.keys * kVecs; ++i) scores[i] *= __builtin_fabsf(scale);
    }
    for (int key = 0; keys.bias && key < keys.keys; ++key) {
      const Vec bias = splat(keys.bias[key] / remaining_scale(scale));
      for (int v = 0; v < kVecs; ++v) scores[key * kVecs + v] += bias;
    }
  }

  // Replaces scores by weights, as words along the key axis. `keep` is what remains of the earlier weights.
  void weigh(Vec* scores, int keys, float scale, Vec* keep) {
    const float to_log2 = remaining_scale(scale) * kLog2E;
    Vec new_top[kVecs], added[kVecs] = {};
    for (int v = 0; v < kVecs; ++v) new_top[v] = top[v];
    for (int key = 0; key < keys; ++key) {
      for (int v = 0; v < kVecs; ++v) new_top[v] = maximum(scores[key * kVecs + v], new_top[v]);
    }
    // Subtracting before scaling keeps the heaviest weight at exactly 1, however large the scores.
    const auto weight = [&](int key, int v) {
      const Vec result = exp2_nonpositive((scores[key * kVecs + v] - new_top[v]) * to_log2);
      added[v] += result;
      return result;
    };
    for (int word = 0; word * kPerWord < keys; ++word) {
#pragma GCC unroll 4
      for (int v = 0; v < kVecs; ++v) {
        if constexpr (kPerWord == 1) {
          scores[word * kVecs + v] = weight(word, v);
        } else {
          const Bits low = cast_bits<Bits>(weight(2 * word, v)) + 0x8000;
          const Bits high = 2 * word + 1 < keys ? cast_bits<Bits>(weight(2 * word + 1, v)) + 0x8000 : Bits{};
          scores[word * kVecs + v] = cast_bits<Vec>(low >> 16 | (high & 0xffff0000));
        }
      }
    }
    for (int v = 0; v < kVecs; ++v) {
      keep[v] = exp2_nonpositive((top[v] - new_top[v]) * to_log2);
      top[v] = new_top[v];
      sum[v] = sum[v] * keep[v] + added[v];
    }
  }

  float log_sum_exp(int query, float scale) const {
    const int v = query / kLanes, lane = query % kLanes;
    return top[v][lane] * remaining_scale(scale) + __builtin_logf(sum[v][lane]);
  }
};

}  // namespace
}  // namespace mindiesd::cpu
