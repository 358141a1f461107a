// The fused layers: one trip through memory per row. csrc/ops/rows.h gives the formula.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd.h"

namespace mindiesd::cpu {
namespace {

// `Narrow` is the type of every operand that is not float32.
template <typename Narrow>
class RowKernel {
 public:
  static void run(const RowBatch& batch) {
    RowKernel kernel(batch);
    for (int64_t row = 0; row < batch.rows; ++row) {
      kernel.compute_row();
      for (RowOperand* operand : kernel.operands_) operand->data += operand->row_bytes;
    }
  }

 private:
  // Whole vectors are the fast case. `count` matters only for the rest of a row.
  template <bool kWhole>
  struct Piece {
    int64_t start;
    int count;

    template <typename T>
    MINDIESD_INLINE Vec load_as(const char* row) const {
      const T* source = reinterpret_cast<const T*>(row) + start;
      return kWhole ? load(source) : load_first(source, count);
    }

    template <typename T>
    MINDIESD_INLINE void store_as(char* row, Vec value) const {
      T* target = reinterpret_cast<T*>(row) + start;
      kWhole ? store(target, value) : store_first(target, value, count);
    }

    MINDIESD_INLINE Vec get(const RowOperand& operand) const {
      return operand.is_float32 ? load_as<float>(operand.data) : load_as<Narrow>(operand.data);
    }

    MINDIESD_INLINE void put(const RowOperand& operand, Vec value) const {
      operand.is_float32 ? store_as<float>(operand.data, value) : store_as<Narrow>(operand.data, value);
    }

    MINDIESD_INLINE Piece shifted(int64_t by) const { return {start + by, count}; }
  };

  template <typename Body>
  static MINDIESD_INLINE void for_each_piece(int64_t width, Body body) {
    int64_t start = 0;
    for (; start + kLanes <= width; start += kLanes) body(Piece<true>{start, kLanes});
    if (start < width) body(Piece<false>{start, static_cast<int>(width - start)});
  }

  // Sums in chunks, which keeps long rows accurate, and in four chains, which hides the latency.
  template <typename T, typename Term>
  static MINDIESD_INLINE float sum_over(const T* x, int64_t width, Term term) {
    constexpr int kChunk = 256 * kLanes;
    Vec total = {};
    int64_t i = 0;
    while (i + 4 * kLanes <= width) {
      Vec sums[4] = {};
      for (const int64_t end = i + kChunk < width ? i + kChunk : width; i + 4 * kLanes <= end; i += 4 * kLanes) {
        for (int chain = 0; chain < 4; ++chain) sums[chain] += term(load(x + i + chain * kLanes));
      }
      total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    for (; i + kLanes <= width; i += kLanes) total += term(load(x + i));
    if (i < width) total += lane_numbers() < uint32_t(width - i) ? term(load_first(x + i, width - i)) : Vec{};
    return sum_lanes(total);
  }

  template <typename T>
  MINDIESD_INLINE void measure(float& mean, float& rstd) const {
    const T* x = reinterpret_cast<const T*>(b_.x.data);
    if (b_.centres) mean = sum_over(x, b_.width, [](Vec v) { return v; }) / b_.width;
    const float squares = sum_over(x, b_.width, [mean](Vec v) { return (v - mean) * (v - mean); });
    rstd = 1 / __builtin_sqrtf(squares / b_.width + b_.epsilon);
  }

  static MINDIESD_INLINE Vec fast_gelu(Vec x) {
    const Vec decay = exp2_nonpositive(maximum(x, -x) * (-1.702f * 1.44269504088896341f));
    return x * (x < 0.0f ? decay : splat(1)) / (1.0f + decay);
  }

  MINDIESD_INLINE void compute_row() const {
    const RowBatch b = b_;  // a local copy, which stores cannot alias
    float mean = 0, rstd = 1;
    if (b.normalises) b.x.is_float32 ? measure<float>(mean, rstd) : measure<Narrow>(mean, rstd);
    if (b.mean.data) Piece<false>{0, 1}.put(b.mean, splat(mean));
    if (b.rstd.data) Piece<false>{0, 1}.put(b.rstd, splat(rstd));

    // Fetching ahead while this row is written overlaps the passes that would otherwise wait for memory in turn.
    const char* ahead = b.x.data + (b.x.row_bytes > 2048 ? b.x.row_bytes : 4 * b.x.row_bytes);
    const auto before_rotation = [&](auto piece) __attribute__((always_inline)) {
      __builtin_prefetch(ahead + piece.start * (b.x.is_float32 ? 4 : 2), 0, 2);
      Vec y = (piece.get(b.x) - mean) * rstd;
      if (b.weight.data) y *= piece.get(b.weight);
      if (b.bias.data) y += piece.get(b.bias);
      if (b.scale.data) y = y * (1.0f + piece.get(b.scale)) + piece.get(b.shift);
      return y;
    };
    if (!b.cos.data) {
      for_each_piece(b.width, [&](auto piece) __attribute__((always_inline)) {
        const Vec y = before_rotation(piece);
        piece.put(b.out, b.fast_gelu ? fast_gelu(y) : y);
      });
    } else if (b.interleaved) {
      for_each_piece(b.width, [&](auto piece) __attribute__((always_inline)) {
        const Vec y = before_rotation(piece);
        piece.put(b.out, y * piece.get(b.cos) + rotate_pairs(y) * piece.get(b.sin));
      });
    } else {
      for_each_piece(b.width / 2, [&](auto low) __attribute__((always_inline)) {
        const auto high = low.shifted(b.width / 2);
        const Vec first = before_rotation(low), second = before_rotation(high);
        low.put(b.out, first * low.get(b.cos) - second * low.get(b.sin));
        high.put(b.out, second * high.get(b.cos) + first * high.get(b.sin));
      });
    }
  }

  explicit RowKernel(const RowBatch& batch) : b_(batch) {}

  RowBatch b_;
  RowOperand* const operands_[10] = {&b_.x,   &b_.weight, &b_.bias, &b_.scale, &b_.shift,
                                     &b_.cos, &b_.sin,    &b_.out,  &b_.mean,  &b_.rstd};
};

}  // namespace
}  // namespace mindiesd::cpu
