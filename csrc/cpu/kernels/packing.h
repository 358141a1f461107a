// Lays tokens out as the operands of a product. product.h describes `a` and `b`.
#pragma once

#include "cpu/kernels/product.h"

namespace mindiesd::cpu {
namespace {

template <typename T>
T* row_of(Rows rows, int row) {
  return static_cast<T*>(rows.data) + row * rows.stride;
}

template <typename T, typename Product>
struct Packing {
  static constexpr int kPerWord = Product::kPerWord, kRows = Product::kRows, kWidth = Product::kVecs * kLanes;

  static int words(int elements) { return (elements + kPerWord - 1) / kPerWord; }
  static int a_words(int rows, int depth) { return round_up(round_up(rows, kRows) * words(depth), 16); }

  // One token as words along the head axis.
  static void read_token(Word* target, const T* source, int dim) {
    if constexpr (kPerWord == 1) {
      convert_row(reinterpret_cast<float*>(target), source, dim);
    } else {
      target[words(dim) - 1] = 0;
      __builtin_memcpy(target, source, dim * sizeof(T));
    }
  }

  // An `a` with one row for each token.
  static void tokens_as_rows(Rows x, int count, int dim, Word* packed) {
    const int depth = words(dim);
    for (int first = 0; first < count; first += kRows, packed += depth * kRows) {
      Word tokens[kRows][kMaxHeadDim];
      // The last token stands in for missing ones, whose products are never read.
      for (int r = 0; r < kRows; ++r) read_token(tokens[r], row_of<T>(x, smaller(first + r, count - 1)), dim);
      for (int d = 0; d < depth; ++d) {
        for (int r = 0; r < kRows; ++r) packed[d * kRows + r] = tokens[r][d];
      }
    }
  }

  // An `a` with one row for each channel.
  static void channels_as_rows(Rows x, int count, int dim, Word* packed) {
    const int depth = words(count);
    Word channels[kMaxHeadDim + kRows] = {};
    for (int word = 0; word < depth; ++word) {
      read_channels(channels, x, word, count, dim);
      for (int d = 0; d < dim; d += kRows) {
        __builtin_memcpy(packed + d * depth + word * kRows, channels + d, kRows * sizeof(Word));
      }
    }
  }

  // A `b` for each kWidth tokens, with one token per lane. The last token fills the spare lanes.
  static void tokens_as_lanes(Rows x, int count, int dim, bool negated, Word* packed) {
    const int depth = words(dim);
    const uint32_t flip = !negated ? 0 : kPerWord == 1 ? 0x80000000 : 0x80008000;
    Word tokens[kLanes][kMaxHeadDim] = {};
    for (int first = 0; first < round_up(count, kWidth); first += kLanes) {
      for (int i = 0; i < kLanes; ++i) read_token(tokens[i], row_of<T>(x, smaller(first + i, count - 1)), dim);
      Word* columns = packed + first / kWidth * depth * kWidth + first % kWidth;
      for (int d = 0; d < depth; d += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = cast_bits<Vec>(read<Bits>(tokens[i] + d) ^ flip);
        transpose(square);
        for (int i = 0; i < smaller(kLanes, depth - d); ++i) write(columns + (d + i) * kWidth, square[i]);
      }
    }
  }

  // A `b` for each kWidth channels, with one channel per lane. Zeros fill the tokens up to a multiple of kWidth.
  static void channels_as_lanes(Rows x, int count, int dim, Word* packed) {
    const int depth = words(round_up(count, kWidth));
    alignas(kBufferAlignment) Word channels[kMaxHeadDim] = {};
    for (int word = 0; word < depth; ++word) {
      if (word < words(count)) read_channels(channels, x, word, count, dim);
      if (word == words(count)) __builtin_memset(channels, 0, sizeof channels);
      for (int d = 0; d < dim; d += kWidth) {
        __builtin_memcpy(packed + d * depth + word * kWidth, channels + d, kWidth * sizeof(Word));
      }
    }
  }

 private:
  // For each channel, one word along the token axis.
  static void read_channels(Word* target, Rows x, int word, int count, int dim) {
    const T* token = row_of<T>(x, word * kPerWord);
    if constexpr (kPerWord == 1) {
      read_token(target, token, dim);
    } else {
      const T* next = 2 * word + 1 < count ? token + x.stride : nullptr;
      int d = 0;
      for (; next && d + kLanes <= dim; d += kLanes) write(target + d, widen(token + d) | widen(next + d) << 16);
      for (; d < dim; ++d) target[d] = uint32_t(token[d]) | (next ? uint32_t(next[d]) << 16 : 0);
    }
  }
};

}  // namespace
}  // namespace mindiesd::cpu
