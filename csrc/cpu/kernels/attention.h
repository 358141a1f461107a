// Flash attention for one tile of queries.
//
// Everything is transposed, with one query per vector lane: scores are K * Qᵀ and the output is Vᵀ * P. The softmax
// then needs no reduction across lanes, and ragged key tiles need no mask.
#pragma once

#include "cpu/kernels/product.h"

namespace mindiesd::cpu {
namespace {

template <typename T, typename Product>
class FlashAttention {
 public:
  static constexpr AttentionKernel kernel() { return {packed_bytes, scratch_bytes, pack, pack_slope, attend}; }

 private:
  static constexpr int kPerWord = Product::kPerWord, kRows = Product::kRows, kVecs = Product::kVecs;
  static constexpr int kWidth = kVecs * kLanes;  // queries per panel
  static constexpr int kPanels = kTileQueries / kWidth;

  static constexpr float kLog2E = 1.44269504088896341f;

  struct Softmax {
    Vec maximum[kVecs], sum[kVecs];
  };

  static int words(int elements) { return (elements + kPerWord - 1) / kPerWord; }
  static int key_words(int keys, int dim) { return round_up(round_up(keys, kRows) * words(dim), 16); }
  static int value_words(int keys, int dim) { return round_up(round_up(dim, kRows) * words(keys), 16); }
  static T* row_of(Rows rows, int row) { return static_cast<T*>(rows.data) + row * rows.stride; }

  static size_t packed_bytes(int keys, int dim) {
    return sizeof(Word) * (key_words(keys, dim) + value_words(keys, dim));
  }

  static size_t scratch_bytes(int dim) {
    return sizeof(Word) * (kTileQueries * (words(dim) + round_up(dim, kRows)) +
                           kWidth * round_up(dim > kTileKeys ? dim : kTileKeys, kRows));
  }

  // One token as words along the head axis.
  static void read_token(Word* target, const T* source, int dim) {
    if constexpr (kPerWord == 1) {
      convert_row(reinterpret_cast<float*>(target), source, dim);
    } else {
      target[words(dim) - 1] = 0;
      __builtin_memcpy(target, source, dim * sizeof(T));
    }
  }

  static void pack_keys(Rows key, int keys, int dim, Word* packed) {
    const int depth = words(dim);
    for (int first = 0; first < keys; first += kRows, packed += depth * kRows) {
      Word tokens[kRows][kMaxHeadDim];
      // The last key stands in for missing ones, whose scores are never read.
      for (int r = 0; r < kRows; ++r) read_token(tokens[r], row_of(key, smaller(first + r, keys - 1)), dim);
      for (int d = 0; d < depth; ++d) {
        for (int r = 0; r < kRows; ++r) packed[d * kRows + r] = tokens[r][d];
      }
    }
  }

  static void pack_values(Rows value, int keys, int dim, Word* packed) {
    const int depth = words(keys);
    Word channels[kMaxHeadDim + kRows] = {};
    for (int word = 0; word < depth; ++word) {
      const T* token = row_of(value, word * kPerWord);
      if constexpr (kPerWord == 1) {
        read_token(channels, token, dim);
      } else {
        const T* next = 2 * word + 1 < keys ? token + value.stride : nullptr;
        for (int d = 0; d < dim; ++d) channels[d] = uint32_t(token[d]) | (next ? uint32_t(next[d]) << 16 : 0);
      }
      for (int d = 0; d < dim; d += kRows) {
        __builtin_memcpy(packed + d * depth + word * kRows, channels + d, kRows * sizeof(Word));
      }
    }
  }

  static void pack(Rows key, Rows value, int keys, int dim, void* packed) {
    pack_keys(key, keys, dim, static_cast<Word*>(packed));
    pack_values(value, keys, dim, static_cast<Word*>(packed) + key_words(keys, dim));
  }

  static void pack_slope(Rows slope, int dim, void* packed) {
    pack_values(slope, dim, dim, static_cast<Word*>(packed));
  }

  // Writes [panel][depth][kWidth]. The queries take the scale's sign, so that the largest score is the heaviest.
  static void pack_queries(const QueryTile& tile, Word* packed) {
    const int depth = words(tile.head_dim);
    const uint32_t flip = tile.scale >= 0 ? 0 : kPerWord == 1 ? 0x80000000 : 0x80008000;
    Word tokens[kLanes][kMaxHeadDim] = {};
    for (int first = 0; first < round_up(tile.queries, kWidth); first += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        read_token(tokens[i], row_of(tile.query, smaller(first + i, tile.queries - 1)), tile.head_dim);
      }
      Word* columns = packed + first / kWidth * depth * kWidth + first % kWidth;
      for (int d = 0; d < depth; d += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = cast_bits<Vec>(read<Bits>(tokens[i] + d) ^ flip);
        transpose(square);
        for (int i = 0; i < smaller(kLanes, depth - d); ++i) write(columns + (d + i) * kWidth, square[i]);
      }
    }
  }

  // Replaces scores by weights, as words along the key axis. `keep` is what remains of the earlier weights.
  static void weigh(Vec* scores, int keys, float to_log2, Softmax& state, Vec* keep) {
    Vec top[kVecs], sum[kVecs] = {};
    for (int v = 0; v < kVecs; ++v) top[v] = state.maximum[v];
    for (int key = 0; key < keys; ++key) {
      for (int v = 0; v < kVecs; ++v) top[v] = maximum(scores[key * kVecs + v], top[v]);
    }
    // Subtracting before scaling keeps the heaviest weight at exactly 1, however large the scores.
    const auto weight = [&](int key, int v) {
      const Vec result = exp2_nonpositive((scores[key * kVecs + v] - top[v]) * to_log2);
      sum[v] += result;
      return result;
    };
    for (int word = 0; word < words(keys); ++word) {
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
      keep[v] = exp2_nonpositive((state.maximum[v] - top[v]) * to_log2);
      state.maximum[v] = top[v];
      state.sum[v] = state.sum[v] * keep[v] + sum[v];
    }
  }

  // A scale of zero goes into the scores instead, and so does one so small that a bias over it would overflow.
  static bool is_tiny(float scale) { return __builtin_fabsf(scale) < 1e-20f; }
  static float scale_of(const QueryTile& tile) { return is_tiny(tile.scale) ? 1 : __builtin_fabsf(tile.scale); }

  static void scale_scores(Vec* scores, int keys, float scale) {
    for (int i = 0; i < keys * kVecs; ++i) scores[i] *= __builtin_fabsf(scale);
  }

  static void add_bias(Vec* scores, const KeyTile& keys, float scale) {
    for (int key = 0; key < keys.keys; ++key) {
      const Vec bias = splat(keys.bias[key] / scale);
      for (int v = 0; v < kVecs; ++v) scores[key * kVecs + v] += bias;
    }
  }

  // The weights so far sum to `state.sum`. The packed queries are laid out as weights are, and carry the scale's sign.
  static void add_slope(const QueryTile& tile, const Bits* queries, const Softmax& state, Vec* outputs, Vec* scratch,
                        MatrixUnit unit) {
    const int dim = tile.head_dim;
    const float sign = tile.scale >= 0 ? 1 : -1;
    Product::multiply(static_cast<const Word*>(tile.slope), queries, dim, words(dim), scratch, nullptr, unit);
    for (int i = 0; i < dim * kVecs; ++i) outputs[i] += scratch[i] * state.sum[i % kVecs] * sign;
  }

  // The slope may overshoot values near the end of float16's range. An infinity of the inputs stays one.
  static Vec within_range(Vec x, const void*) { return x; }
  static Vec within_range(Vec x, const Float16*) {
    const Vec most = splat(65504);
    return x - x != 0 ? x : x > most ? most : x < -most ? -most : x;
  }

  static void write_results(const QueryTile& tile, const Vec* outputs, const Softmax* states) {
    const int dim = tile.head_dim;
    for (int first = 0; first < tile.queries; first += kLanes) {
      const int panel = first / kWidth, v = first % kWidth / kLanes;
      const Vec sum = states[panel].sum[v], top = states[panel].maximum[v], inverse = sum == 0 ? Vec{} : 1 / sum;
      const Vec* columns = outputs + panel * round_up(dim, kRows) * kVecs + v;
      float tokens[kLanes][kMaxHeadDim];
      for (int d = 0; d < dim; d += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = columns[smaller(d + i, dim - 1) * kVecs] * inverse;
        if (tile.slope) {
          for (Vec& channel : square) channel = within_range(channel, static_cast<T*>(nullptr));
        }
        transpose(square);
        for (int i = 0; i < kLanes; ++i) store(tokens[i] + d, square[i]);
      }
      for (int i = 0, q = first; i < kLanes && q < tile.queries; ++i, ++q) {
        tile.lse[q * tile.lse_stride] = top[i] * scale_of(tile) + __builtin_logf(sum[i]);
        convert_row(row_of(tile.out, q), tokens[i], dim);
      }
    }
  }

  static void attend(const QueryTile& tile, const KeyTile* key_tiles, int64_t count, void* scratch, MatrixUnit unit) {
    const int dim = tile.head_dim, panels = round_up(tile.queries, kWidth) / kWidth;
    const int query_vecs = words(dim) * kVecs, output_vecs = round_up(dim, kRows) * kVecs;
    Bits* queries = static_cast<Bits*>(scratch);
    Vec* outputs = reinterpret_cast<Vec*>(queries + kPanels * query_vecs);
    Vec* scores = outputs + kPanels * output_vecs;
    const float to_log2 = scale_of(tile) * kLog2E;

    pack_queries(tile, reinterpret_cast<Word*>(queries));
    __builtin_memset(outputs, 0, panels * output_vecs * sizeof(Vec));
    Softmax states[kPanels] = {};
    for (Softmax& state : states) {
      for (Vec& top : state.maximum) top = splat(-__FLT_MAX__);
    }

    for (int q = 0; q < tile.queries; ++q) {  // scattered rows would each stall write_results
      for (int d = 0; d < dim; d += kBufferAlignment / sizeof(T)) {
        __builtin_prefetch(row_of(tile.out, q) + d, /*for writing*/ 1, /*into L2*/ 2);
      }
    }

    for (const KeyTile* next = key_tiles; next != key_tiles + count; ++next) {
      const Word* keys = static_cast<const Word*>(next->packed);
      const Word* values = keys + key_words(next->keys, dim);
      for (int panel = 0; panel < panels; ++panel) {
        Vec keep[kVecs];
        Product::multiply(keys, queries + panel * query_vecs, next->keys, words(dim), scores, nullptr, unit);
        if (is_tiny(tile.scale)) scale_scores(scores, next->keys, tile.scale);
        if (next->bias) add_bias(scores, *next, scale_of(tile));
        weigh(scores, next->keys, to_log2, states[panel], keep);
        Product::multiply(values, reinterpret_cast<const Bits*>(scores), dim, words(next->keys),
                          outputs + panel * output_vecs, keep, unit);
        if (tile.slope && next + 1 == key_tiles + tile.sloped_tiles) {
          add_slope(tile, queries + panel * query_vecs, states[panel], outputs + panel * output_vecs, scores, unit);
        }
      }
    }
    write_results(tile, outputs, states);
  }
};

}  // namespace
}  // namespace mindiesd::cpu
