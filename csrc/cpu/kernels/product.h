// The matrix product behind attention and its gradient: c[rows][kWidth] from a[rows][depth] and b[depth][kWidth].
//
// Operands are 32-bit words that hold kPerWord elements of the depth axis. `a` is stored in panels of kRows rows,
// [panel][depth][kRows], so that it is read front to back, one broadcast at a time. An `a` that was just computed
// may be stored row after row instead.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd.h"

namespace mindiesd::cpu {
namespace {

using Word = uint32_t __attribute__((may_alias));

enum class Order { kPanels, kRowMajor };

// Products whose accumulators stay in vector registers.
template <typename Step>
struct RegisterProduct : Step {
  using Step::kRows;
  using Step::kVecs;

  // c = a * b, plus c * keep if keep is given.
  template <Order kOrder = Order::kPanels>
  static void multiply(const Word* a, const Bits* b, int rows, int depth, Vec* c, const Vec* keep, MatrixUnit) {
    const int64_t row_step = kOrder == Order::kPanels ? 1 : depth, depth_step = kOrder == Order::kPanels ? kRows : 1;
    for (int row = 0; row < rows; row += kRows, a += kRows * depth, c += kRows * kVecs) {
      const Word* factors = a;
      Vec sums[kRows][kVecs] = {};
#pragma GCC unroll 2
      for (const Bits* column = b; column != b + depth * kVecs; column += kVecs, factors += depth_step) {
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < kVecs; ++v) sums[r][v] = Step::add(sums[r][v], factors + r * row_step, column[v]);
        }
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVecs; ++v) c[r * kVecs + v] = keep ? c[r * kVecs + v] * keep[v] + sums[r][v] : sums[r][v];
      }
    }
  }
};

struct FloatStep {
  static constexpr int kPerWord = 1;
  // As many accumulators as hide the latency of a multiply-add and fit the register file.
#if defined(__AVX512F__)
  static constexpr int kRows = 8, kVecs = 2;
#elif defined(__aarch64__)
  static constexpr int kRows = 4, kVecs = 4;
#else
  static constexpr int kRows = 6, kVecs = 2;
#endif

  static MINDIESD_INLINE Vec add(Vec sum, const Word* a, Bits b) {
    return splat(read<float>(a)) * cast_bits<Vec>(b) + sum;
  }
};

using FloatProduct = RegisterProduct<FloatStep>;

#if defined(MINDIESD_MATRIX_UNIT)

struct BFloat16Product {
  static constexpr int kPerWord = 2, kRows = 1, kVecs = 4;

  template <Order = Order::kPanels>  // panels of one row are row-major
  static void multiply(const Word* a, const Bits* b, int rows, int depth, Vec* c, const Vec* keep, MatrixUnit unit) {
    if (keep) {
      for (int v = 0; v < kVecs; ++v) {
        // Once the running maxima have settled, most tiles need no rescaling.
        if (_mm512_cmp_ps_mask(keep[v], splat(1), _CMP_NEQ_UQ) == 0) continue;
        for (int row = 0; row < rows; ++row) c[row * kVecs + v] *= keep[v];
      }
    }
    unit(rows, kVecs * kLanes, depth * kPerWord, keep != nullptr, a, b, reinterpret_cast<float*>(c));
  }
};

#elif defined(MINDIESD_BF16_DOT)

struct PairStep {
  static constexpr int kPerWord = 2, kRows = 8, kVecs = 2;

  static MINDIESD_INLINE Vec add(Vec sum, const Word* a, Bits b) {
    return _mm512_dpbf16_ps(sum, cast_bits<__m512bh>(Bits{} + *a), cast_bits<__m512bh>(b));
  }
};

using BFloat16Product = RegisterProduct<PairStep>;

#else

using BFloat16Product = FloatProduct;

#endif

}  // namespace
}  // namespace mindiesd::cpu
