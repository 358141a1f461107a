// Flash attention for one tile of queries.
//
// Everything is transposed, with one query per vector lane: scores are K * Qᵀ and the output is Vᵀ * P. The softmax
// then needs no reduction across lanes, and ragged key tiles need no mask.
#pragma once

#include "cpu/kernels/packing.h"
#include "cpu/kernels/softmax.h"

namespace mindiesd::cpu {
namespace {

template <typename T, typename Product>
class FlashAttention {
 public:
  static constexpr AttentionKernel kernel() { return {packed_bytes, scratch_bytes, pack, pack_slope, attend}; }

 private:
  using Pack = Packing<T, Product>;
  using State = Softmax<Product>;

  static constexpr int kRows = Product::kRows, kVecs = Product::kVecs;
  static constexpr int kWidth = kVecs * kLanes;  // queries per panel
  static constexpr int kPanels = kTileQueries / kWidth;

  static size_t packed_bytes(int keys, int dim) {
    return sizeof(Word) * (Pack::a_words(keys, dim) + Pack::a_words(dim, keys));
  }

  static size_t scratch_bytes(int dim) {
    return sizeof(Word) * (kTileQueries * (Pack::words(dim) + round_up(dim, kRows)) +
                           kWidth * round_up(dim > kTileKeys ? dim : kTileKeys, kRows));
  }

  static void pack(Rows key, Rows value, int keys, int dim, void* packed) {
    Pack::tokens_as_rows(key, keys, dim, static_cast<Word*>(packed));
    Pack::channels_as_rows(value, keys, dim, static_cast<Word*>(packed) + Pack::a_words(keys, dim));
  }

  static void pack_slope(Rows slope, int dim, void* packed) {
    Pack::channels_as_rows(slope, dim, dim, static_cast<Word*>(packed));
  }

  // The weights so far sum to `state.sum`. The packed queries are laid out as weights are, and carry the scale's sign.
  static void add_slope(const QueryTile& tile, const Bits* queries, const State& state, Vec* outputs, Vec* scratch,
                        MatrixUnit unit) {
    const int dim = tile.head_dim;
    const float sign = tile.scale >= 0 ? 1 : -1;
    Product::multiply(static_cast<const Word*>(tile.slope), queries, dim, Pack::words(dim), scratch, nullptr, unit);
    for (int i = 0; i < dim * kVecs; ++i) outputs[i] += scratch[i] * state.sum[i % kVecs] * sign;
  }

  // The slope may overshoot values near the end of float16's range. An infinity of the inputs stays one.
  static Vec within_range(Vec x, const void*) { return x; }
  static Vec within_range(Vec x, const Float16*) {
    const Vec most = splat(65504);
    return x - x != 0 ? x : x > most ? most : x < -most ? -most : x;
  }

  static void write_results(const QueryTile& tile, const Vec* outputs, const State* states) {
    const int dim = tile.head_dim;
    for (int first = 0; first < tile.queries; first += kLanes) {
      const int panel = first / kWidth, v = first % kWidth / kLanes;
      const Vec sum = states[panel].sum[v], inverse = sum == 0 ? Vec{} : 1 / sum;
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
        tile.lse[q * tile.lse_stride] = states[panel].log_sum_exp(q % kWidth, tile.scale);
        convert_row(row_of<T>(tile.out, q), tokens[i], dim);
      }
    }
  }

  static void attend(const QueryTile& tile, const KeyTile* key_tiles, int64_t count, void* scratch, MatrixUnit unit) {
    const int dim = tile.head_dim, panels = round_up(tile.queries, kWidth) / kWidth;
    const int query_vecs = Pack::words(dim) * kVecs, output_vecs = round_up(dim, kRows) * kVecs;
    Bits* queries = static_cast<Bits*>(scratch);
    Vec* outputs = reinterpret_cast<Vec*>(queries + kPanels * query_vecs);
    Vec* scores = outputs + kPanels * output_vecs;

    Pack::tokens_as_lanes(tile.query, tile.queries, dim, tile.scale < 0, reinterpret_cast<Word*>(queries));
    __builtin_memset(outputs, 0, panels * output_vecs * sizeof(Vec));
    State states[kPanels];

    for (int q = 0; q < tile.queries; ++q) {  // scattered rows would each stall write_results
      for (int d = 0; d < dim; d += kBufferAlignment / sizeof(T)) {
        __builtin_prefetch(row_of<T>(tile.out, q) + d, /*for writing*/ 1, /*into L2*/ 2);
      }
    }

    for (const KeyTile* next = key_tiles; next != key_tiles + count; ++next) {
      const Word* values = static_cast<const Word*>(next->packed) + Pack::a_words(next->keys, dim);
      for (int panel = 0; panel < panels; ++panel) {
        Vec keep[kVecs];
        State::score(*next, queries + panel * query_vecs, Pack::words(dim), tile.scale, scores, unit);
        states[panel].weigh(scores, next->keys, tile.scale, keep);
        Product::multiply(values, reinterpret_cast<const Bits*>(scores), dim, Pack::words(next->keys),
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
