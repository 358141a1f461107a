// The fused layers: one trip through memory per row. csrc/ops/rows.h gives the formula.
#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/simd.h"

#define MINDIESD_INLINE_LAMBDA __attribute__((always_inline))

namespace mindiesd::cpu {
namespace {

template <int N>
struct Vecs {
  Vec at[N];
};

template <int N, typename Body>
MINDIESD_INLINE void repeat(Body body) {
#pragma GCC unroll 8
  for (int i = 0; i < N; ++i) body(i);
}

// Sums in chunks, which keeps long rows accurate, and in four chains, which hides the latency.
template <typename T, typename Term>
MINDIESD_INLINE float sum_over(const T* x, int64_t width, Term term) {
  constexpr int kChunk = 256 * kLanes;
  Vec total = {};
  int64_t i = 0;
  while (i + 4 * kLanes <= width) {
    Vec sums[4] = {};
    for (const int64_t end = i + kChunk < width ? i + kChunk : width; i + 4 * kLanes <= end; i += 4 * kLanes) {
      repeat<4>([&](int chain) MINDIESD_INLINE_LAMBDA { sums[chain] += term(load_in_any_order(x + i, chain)); });
    }
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; i + kLanes <= width; i += kLanes) total += term(load(x + i));
  if (i < width) total += lane_numbers() < uint32_t(width - i) ? term(load_first(x + i, width - i)) : Vec{};
  return sum_lanes(total);
}

// The mean is `mean + residue`, because a row far from zero may vary by less than float32 resolves in its mean.
struct Moments {
  float mean, residue, rstd;
};

template <typename T>
double sum_in_float64(const T* x, int64_t width, double centre, bool squared) {
  double sums[kLanes] = {}, total = 0;
  int64_t i = 0;
  const auto term = [=](double value) { return (value - centre) * (squared ? value - centre : 1); };
  for (; i + kLanes <= width; i += kLanes) {
    float values[kLanes];
    store(values, load(x + i));
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(values[lane]);
  }
  for (; i < width; ++i) total += term(load_first(x + i, 1)[0]);
  for (const double sum : sums) total += sum;
  return total;
}

template <typename T>
__attribute__((noinline)) Moments measure_in_float64(const RowBatch& b, const T* x) {
  const double mean = b.centres ? sum_in_float64(x, b.width, 0, false) / b.width : 0;
  const double variance = sum_in_float64(x, b.width, mean, true) / b.width;
  return {float(mean), float(mean - float(mean)), float(1 / __builtin_sqrt(variance + b.epsilon))};
}

MINDIESD_INLINE Vec fast_gelu(Vec x) {
  const Vec decay = exp2_nonpositive(maximum(x, -x) * (-1.702f * 1.44269504088896341f));
  return x * (x < 0.0f ? decay : splat(1)) / (1.0f + decay);
}

// N vectors of one row. Stages and dtypes are chosen at run time, so whole pieces are several vectors long to repay the
// branches. A piece of one vector holds only `count` elements. `Narrow` is the type of all that is not float32.
template <typename Narrow, int N>
struct Piece {
  int64_t row, start;
  int count;

  template <typename T>
  MINDIESD_INLINE T* address(const RowOperand& operand) const {
    return reinterpret_cast<T*>(operand.data + row * operand.row_bytes) + start;
  }

  // Calls use(i, the operand's ith vector).
  template <typename Use>
  MINDIESD_INLINE void with(const RowOperand& operand, Use use) const {
    const auto read_from = [&](const auto* source) MINDIESD_INLINE_LAMBDA {
      repeat<N>([&](int i) MINDIESD_INLINE_LAMBDA {
        use(i, N > 1 || count == kLanes ? load(source + i * kLanes) : load_first(source, count));
      });
    };
    operand.is_float32 ? read_from(address<float>(operand)) : read_from(address<Narrow>(operand));
  }

  MINDIESD_INLINE void put(const RowOperand& operand, const Vecs<N>& y) const {
    const auto write_to = [&](auto* target) MINDIESD_INLINE_LAMBDA {
      if constexpr (N == 1) {
        count == kLanes ? store(target, y.at[0]) : store_first(target, y.at[0], count);
      } else {
        repeat<N / 2>([&](int i)
                          MINDIESD_INLINE_LAMBDA { store_two(target + 2 * i * kLanes, y.at[2 * i], y.at[2 * i + 1]); });
      }
    };
    operand.is_float32 ? write_to(address<float>(operand)) : write_to(address<Narrow>(operand));
  }

  // Fetching a later row while this one is written overlaps passes that would otherwise wait for memory in turn.
  MINDIESD_INLINE void prefetch(const RowOperand& operand, int64_t bytes_ahead) const {
    const auto fetch = [&](const auto* source) MINDIESD_INLINE_LAMBDA {
      repeat<N * kLanes * sizeof *source / 64>([&](int line) MINDIESD_INLINE_LAMBDA {
        __builtin_prefetch(reinterpret_cast<const char*>(source) + bytes_ahead + 64 * line, 0, 2);
      });
    };
    operand.is_float32 ? fetch(address<float>(operand)) : fetch(address<Narrow>(operand));
  }

  MINDIESD_INLINE Vecs<N> before_rotation(const RowBatch& b, Moments m) const {
    Vecs<N> y;
    prefetch(b.x, b.x.row_bytes > 2048 ? b.x.row_bytes : 2048);
    prefetch(b.out, 1024);
    with(b.x, [&](int i, Vec x) MINDIESD_INLINE_LAMBDA { y.at[i] = x; });
    if (b.centres) repeat<N>([&](int i) MINDIESD_INLINE_LAMBDA { y.at[i] -= m.mean; });
    if (__builtin_expect(m.residue != 0, 0)) repeat<N>([&](int i) MINDIESD_INLINE_LAMBDA { y.at[i] -= m.residue; });
    if (b.normalises) repeat<N>([&](int i) MINDIESD_INLINE_LAMBDA { y.at[i] *= m.rstd; });
    if (b.weight.data) with(b.weight, [&](int i, Vec weight) MINDIESD_INLINE_LAMBDA { y.at[i] *= weight; });
    if (b.bias.data) with(b.bias, [&](int i, Vec bias) MINDIESD_INLINE_LAMBDA { y.at[i] += bias; });
    if (b.scale.data) {
      with(b.scale, [&](int i, Vec scale) MINDIESD_INLINE_LAMBDA { y.at[i] += y.at[i] * scale; });
      with(b.shift, [&](int i, Vec shift) MINDIESD_INLINE_LAMBDA { y.at[i] += shift; });
    }
    return y;
  }

  // Writes y * cos + partner(i) * sin.
  template <typename Partner>
  MINDIESD_INLINE void put_rotated(const RowBatch& b, const Vecs<N>& y, Partner partner) const {
    Vecs<N> out;
    if (row == 0) {  // heads share a table row, and the next token's usually follows it
      prefetch(b.cos, 1024);
      prefetch(b.sin, 1024);
    }
    with(b.cos, [&](int i, Vec cos) MINDIESD_INLINE_LAMBDA { out.at[i] = y.at[i] * cos; });
    with(b.sin, [&](int i, Vec sin) MINDIESD_INLINE_LAMBDA { out.at[i] += partner(i) * sin; });
    put(b.out, out);
  }
};

template <typename Narrow, int kLongest, typename Body>
MINDIESD_INLINE void for_each_piece(int64_t row, int64_t width, Body body) {
  int64_t start = 0;
  for (; start + kLongest * kLanes <= width; start += kLongest * kLanes)
    body(Piece<Narrow, kLongest>{row, start, kLanes});
  for (; start < width; start += kLanes) {
    body(Piece<Narrow, 1>{row, start, width - start < kLanes ? static_cast<int>(width - start) : kLanes});
  }
}

template <typename Narrow>
MINDIESD_INLINE void write_row(const RowBatch& b, int64_t row, Moments m) {
  if (b.cos.data && !b.interleaved) {
    for_each_piece<Narrow, 4>(row, b.width / 2, [&](auto low) MINDIESD_INLINE_LAMBDA {
      const decltype(low) high{row, low.start + b.width / 2, low.count};
      const auto first = low.before_rotation(b, m), second = high.before_rotation(b, m);
      low.put_rotated(b, first, [&](int i) MINDIESD_INLINE_LAMBDA { return -second.at[i]; });
      high.put_rotated(b, second, [&](int i) MINDIESD_INLINE_LAMBDA { return first.at[i]; });
    });
    return;
  }
  for_each_piece<Narrow, 8>(row, b.width, [&](auto piece) MINDIESD_INLINE_LAMBDA {
    auto y = piece.before_rotation(b, m);
    if (b.cos.data) return piece.put_rotated(b, y, [&](int i) MINDIESD_INLINE_LAMBDA { return rotate_pairs(y.at[i]); });
    if (b.fast_gelu)
      repeat<sizeof y / sizeof(Vec)>([&](int i) MINDIESD_INLINE_LAMBDA { y.at[i] = fast_gelu(y.at[i]); });
    piece.put(b.out, y);
  });
}

template <typename Narrow>
MINDIESD_INLINE Moments measure_row(const RowBatch& b, int64_t row) {
  const Piece<Narrow, 1> first{row, 0, 1};
  const auto measure = [&](const auto* x) MINDIESD_INLINE_LAMBDA {
    const float centre = b.centres ? sum_over(x, b.width, [](Vec v) { return v; }) / b.width : 0;
    const float squares = b.centres ? sum_over(x, b.width, [=](Vec v) { return (v - centre) * (v - centre); })
                                    : sum_over(x, b.width, [](Vec v) { return v * v; });
    const float variance = squares / b.width + b.epsilon;
    // Float32 will not do if the mean is many deviations from zero, or if the squares have left its range.
    const bool is_accurate = centre * centre <= 64 * variance && variance > 1e-30f && variance < 1e30f;
    return __builtin_expect(is_accurate, 1) ? Moments{centre, 0, 1 / __builtin_sqrtf(variance)}
                                            : measure_in_float64(b, x);
  };
  const Moments m =
      b.x.is_float32 ? measure(first.template address<float>(b.x)) : measure(first.template address<Narrow>(b.x));
  if (b.mean.data) first.put(b.mean, {splat(m.mean)});
  if (b.rstd.data) first.put(b.rstd, {splat(m.rstd)});
  return m;
}

template <typename Narrow>
void run_rows(const RowBatch& b) {
  // Short rows are measured several at a time, so that their square roots and divisions overlap.
  constexpr int kGroup = 4;
  const int group = b.width <= 256 ? kGroup : 1;
  for (int64_t first = 0; first < b.rows; first += group) {
    const int count = b.rows - first < group ? b.rows - first : group;
    Moments moments[kGroup] = {};
    for (int i = 0; b.normalises && i < count; ++i) moments[i] = measure_row<Narrow>(b, first + i);
    for (int i = 0; i < count; ++i) write_row<Narrow>(b, first + i, moments[i]);
  }
}

}  // namespace
}  // namespace mindiesd::cpu
