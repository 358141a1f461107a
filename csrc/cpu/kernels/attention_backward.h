// The gradient of flash attention, for one tile of queries and some of its tiles of keys.
//
// As in the forward pass, each query has a vector lane. With P the weights and dS the scores' gradient, a pair of tiles
// takes five products:
//
//   Sᵀ = K * Qᵀ     dPᵀ = V * dOᵀ     dQᵀ += Kᵀ * dSᵀ     dV += Pᵀ * dO     dK += dSᵀ * Q
#pragma once

#include "cpu/kernels/packing.h"
#include "cpu/kernels/softmax.h"

namespace mindiesd::cpu {
namespace {

template <typename T, typename Product>
class FlashBackward {
 public:
  static constexpr BackwardKernel kernel() {
    return {packed_bytes, sums_bytes, scratch_bytes, pack, start, accumulate, write_queries, write_keys};
  }

 private:
  using Pack = Packing<T, Product>;
  using State = Softmax<Product>;

  static constexpr int kPerWord = Product::kPerWord, kRows = Product::kRows, kVecs = Product::kVecs;
  static constexpr int kWidth = kVecs * kLanes, kPanels = kTileQueries / kWidth;
  static constexpr int kKeyRows = round_up(kTileKeys, kRows);

  // Rounding the log-sum-exp moves all of a row's weights alike. Past this size, that would show in the result.
  static constexpr float kLargestTrustedLse = sizeof(T) == 4 ? 16 : 512;

  // The terms of one panel of queries.
  struct Panel {
    Vec top[kVecs], offset[kVecs], slack[kVecs], mean[kVecs], grad_lse[kVecs], share[kVecs];
    Bits is_real[kVecs];
  };

  // A thread's memory. The arrays whose size depends on the head's follow it.
  struct Scratch {
    Vec weights[kKeyRows * kVecs], grad_scores[kKeyRows * kVecs];  // of one panel
    Word weight_rows[kKeyRows * kTileQueries / kPerWord], grad_score_rows[kKeyRows * kTileQueries / kPerWord];
    Panel panels[kPanels];

    static int operand_words(int dim) { return kTileQueries * round_up(dim, kWidth) / kPerWord; }
    Word* operand(int number, int dim) { return reinterpret_cast<Word*>(this + 1) + number * operand_words(dim); }
  };

  enum Operand { kQueryLanes, kUpstreamLanes, kQueryChannels, kUpstreamChannels, kOperands };

  static const Bits* as_b(const void* data) { return static_cast<const Bits*>(data); }

  // Of the keys' gradient or the values': [panel of channels][key][kWidth].
  static int sum_vecs(int keys, int dim) { return round_up(keys, kRows) * round_up(dim, kWidth) / kLanes; }

  static size_t packed_bytes(int keys, int dim) {
    return sizeof(Word) * (2 * Pack::a_words(keys, dim) + Pack::a_words(dim, keys));
  }

  static size_t sums_bytes(int keys, int dim) {
    return 2 * sum_vecs(keys, dim) * sizeof(Vec) + round_up(keys, 16) * sizeof(float);
  }

  static size_t scratch_bytes(int dim) {
    return sizeof(Scratch) +
           sizeof(Word) * (kOperands * Scratch::operand_words(dim) + kTileQueries * round_up(dim, kRows));
  }

  static void pack(Rows key, Rows value, int keys, int dim, void* packed) {
    Word* words = static_cast<Word*>(packed);
    Pack::tokens_as_rows(key, keys, dim, words);
    Pack::tokens_as_rows(value, keys, dim, words + Pack::a_words(keys, dim));
    Pack::channels_as_rows(key, keys, dim, words + 2 * Pack::a_words(keys, dim));
  }

  static bool is_trusted(float lse) { return __builtin_fabsf(lse) < kLargestTrustedLse; }

  static void start(const GradientTile& tile, const KeyTile* key_tiles, int64_t count, void* memory, MatrixUnit unit) {
    Scratch& scratch = *static_cast<Scratch*>(memory);
    const float scale = remaining_scale(tile.scale);
    bool all_trusted = true;
    for (int q = 0; q < tile.queries; ++q) {
      const float lse = *row_of<float>(tile.lse, q), top = lse / scale;
      const float offset = static_cast<float>(double{top} * scale - lse) * kLog2E;
      // A weight within the log-sum-exp's rounding of 1 is 1, as that of a lone key must be.
      const float slack = is_trusted(lse) ? -0x1.1p-24f * kLog2E * __builtin_fabsf(lse) : 0;
      tile.terms[q] = {top, offset, slack, /*mean=*/0, *row_of<float>(tile.grad_lse, q), /*share=*/0};
      all_trusted &= is_trusted(lse);
    }
    __builtin_memset(tile.sums, 0, tile.queries * padded_dim(tile.head_dim) * sizeof(float));
    if (count == 0) return;
    find_means(tile, scratch, unit);
    if (!all_trusted) normalise_anew(tile, key_tiles, count, scratch, unit);
  }

  // Each is out * dO, from the diagonal of a product. It then rounds as dP does, and cancels it where one key has all
  // the weight.
  static void find_means(const GradientTile& tile, Scratch& scratch, MatrixUnit unit) {
    const int dim = tile.head_dim, depth = Pack::words(dim);
    Word *upstream = scratch.operand(kUpstreamLanes, dim), *outs = scratch.operand(kQueryLanes, dim);
    Pack::tokens_as_lanes(tile.grad_out, tile.queries, dim, false, upstream);
    for (int first = 0; first < tile.queries; first += kWidth) {
      const int rows = smaller(kWidth, tile.queries - first);
      for (int i = 0; i < round_up(rows, kRows); ++i) {
        Pack::read_token(outs + i * depth, row_of<T>(tile.out, first + smaller(i, rows - 1)), dim);
      }
      Product::template multiply<Order::kRowMajor>(outs, as_b(upstream + first * depth), rows, depth, scratch.weights,
                                                   nullptr, unit);
      for (int i = 0; i < rows; ++i) tile.terms[first + i].mean = scratch.weights[i * kVecs + i / kLanes][i % kLanes];
    }
  }

  // A sixth product finds the rows' largest scores and sums again.
  static void normalise_anew(const GradientTile& tile, const KeyTile* key_tiles, int64_t count, Scratch& scratch,
                             MatrixUnit unit) {
    const int dim = tile.head_dim, depth = Pack::words(dim);
    Word* queries = scratch.operand(kQueryLanes, dim);
    Pack::tokens_as_lanes(tile.query, tile.queries, dim, tile.scale < 0, queries);
    State states[kPanels];
    for (const KeyTile* keys = key_tiles; keys != key_tiles + count; ++keys) {
      for (int first = 0; first < tile.queries; first += kWidth) {
        Vec unused[kVecs];
        State::score(*keys, as_b(queries + first * depth), depth, tile.scale, scratch.weights, unit);
        states[first / kWidth].weigh(scratch.weights, keys->keys, tile.scale, unused);
      }
    }
    for (int q = 0; q < tile.queries; ++q) {
      const float lse = *row_of<float>(tile.lse, q);
      if (is_trusted(lse)) continue;
      const State& state = states[q / kWidth];
      const float sum = state.sum[q % kWidth / kLanes][q % kLanes];
      const float log_share = tile.has_other_keys ? state.log_sum_exp(q % kWidth, tile.scale) - lse : 0;
      tile.terms[q].top = state.top[q % kWidth / kLanes][q % kLanes];
      tile.terms[q].offset = sum == 0 ? 0 : ((log_share > 0 ? 0 : log_share) - __builtin_logf(sum)) * kLog2E;
    }
  }

  static void read_terms(const GradientTile& tile, Panel* panels) {
    for (int q = 0; q < round_up(tile.queries, kWidth); ++q) {
      const QueryTerms& terms = tile.terms[smaller(q, tile.queries - 1)];
      Panel& panel = panels[q / kWidth];
      const int v = q % kWidth / kLanes, lane = q % kLanes;
      panel.top[v][lane] = terms.top;
      panel.offset[v][lane] = terms.offset;
      panel.slack[v][lane] = terms.slack;
      panel.mean[v][lane] = terms.mean;
      panel.grad_lse[v][lane] = terms.grad_lse;
      panel.share[v][lane] = terms.share;
      panel.is_real[v][lane] = q < tile.queries ? ~0u : 0;
    }
  }

  static void store_row(Word* row, const Vec* values) {
    for (int v = 0; v < kVecs; v += 2) {
      if constexpr (kPerWord == 1) {
        store_two(reinterpret_cast<float*>(row) + v * kLanes, values[v], values[v + 1]);
      } else {
        store_two(reinterpret_cast<BFloat16*>(row) + v * kLanes, values[v], values[v + 1]);
      }
    }
  }

  // Turns a panel's scores into weights, and the weights' gradients into the scores'. Both also go into their rows,
  // from word `column` on.
  static void differentiate(Scratch& scratch, const Panel panel, int keys, float scale, int column, int row_words) {
    const float to_log2 = remaining_scale(scale) * kLog2E;
    for (int key = 0; key < keys; ++key) {
      Vec weights[kVecs], grads[kVecs];
#pragma GCC unroll 4
      for (int v = 0; v < kVecs; ++v) {
        const auto real = [&](Vec x) { return cast_bits<Vec>(cast_bits<Bits>(x) & panel.is_real[v]); };
        const int i = key * kVecs + v;
        const Vec power = (scratch.weights[i] - panel.top[v]) * to_log2 + panel.offset[v];
        scratch.weights[i] = weights[v] = real(exp2_nonpositive(power > panel.slack[v] ? Vec{} : power));
        scratch.grad_scores[i] = grads[v] =
            real((scratch.grad_scores[i] - panel.mean[v] + panel.grad_lse[v]) * weights[v]);
      }
      store_row(scratch.weight_rows + key * row_words + column, weights);
      store_row(scratch.grad_score_rows + key * row_words + column, grads);
    }
  }

  static void add_bias_terms(const Scratch& scratch, int keys, Panel& panel, float* grad_bias) {
    Vec share[kVecs] = {};
    for (int key = 0; key < keys; ++key) {
      Vec sum{};
      for (int v = 0; v < kVecs; ++v) {
        share[v] += scratch.weights[key * kVecs + v];
        sum += scratch.grad_scores[key * kVecs + v];
      }
      grad_bias[key] += sum_lanes(sum);
    }
    for (int v = 0; v < kVecs; ++v) panel.share[v] += share[v];
  }

  // Rewrites the panel's gradients as words along the key axis, from their rounded rows.
  static void pair_up_keys(Scratch& scratch, int keys, int column, int row_words) {
    for (int key = 0; key < keys; key += 2) {
      for (int v = 0; v < kVecs; ++v) {
        const Word* low = scratch.grad_score_rows + key * row_words + column + v * kLanes / 2;
        const Bits high = key + 1 < keys ? widen(low + row_words) << 16 : Bits{};
        scratch.grad_scores[key / 2 * kVecs + v] = cast_bits<Vec>(widen(low) | high);
      }
    }
  }

  static void add_pair(const GradientTile& tile, const KeyTile& own, Scratch& scratch, Vec* grad_queries,
                       MatrixUnit unit) {
    const int dim = tile.head_dim, depth = Pack::words(dim), keys = own.keys, key_rows = round_up(keys, kRows);
    const int row_words = round_up(tile.queries, kWidth) / kPerWord;
    const Word* values = static_cast<const Word*>(own.packed) + Pack::a_words(keys, dim);
    const Word* key_channels = values + Pack::a_words(keys, dim);
    Vec *grad_keys = static_cast<Vec*>(own.sums), *grad_values = grad_keys + sum_vecs(keys, dim);
    float* grad_bias = reinterpret_cast<float*>(grad_values + sum_vecs(keys, dim));
    Vec all[kVecs];
    for (Vec& lanes : all) lanes = splat(1);

    for (int first = 0; first < tile.queries; first += kWidth) {
      Panel& panel = scratch.panels[first / kWidth];
      State::score(own, as_b(scratch.operand(kQueryLanes, dim) + first * depth), depth, tile.scale, scratch.weights,
                   unit);
      Product::multiply(values, as_b(scratch.operand(kUpstreamLanes, dim) + first * depth), keys, depth,
                        scratch.grad_scores, nullptr, unit);
      differentiate(scratch, panel, keys, tile.scale, first / kPerWord, row_words);
      if (own.bias) add_bias_terms(scratch, keys, panel, grad_bias);
      if constexpr (kPerWord == 2) pair_up_keys(scratch, keys, first / kPerWord, row_words);
      Product::multiply(key_channels, as_b(scratch.grad_scores), dim, Pack::words(keys),
                        grad_queries + first * round_up(dim, kRows) / kLanes, all, unit);
    }

    const auto add_to = [&](Vec* sums, Word* rows, Operand channels) {
      // The spare rows' products are never read, but stale subnormals in them would stall the others.
      __builtin_memset(rows + keys * row_words, 0, (key_rows - keys) * row_words * sizeof(Word));
      for (int d = 0; d < dim; d += kWidth) {
        Product::template multiply<Order::kRowMajor>(rows, as_b(scratch.operand(channels, dim) + d * row_words), keys,
                                                     row_words, sums + d * key_rows / kLanes, all, unit);
      }
    };
    add_to(grad_values, scratch.weight_rows, kUpstreamChannels);
    add_to(grad_keys, scratch.grad_score_rows, kQueryChannels);
  }

  static void add_to_sums(const GradientTile& tile, const Vec* grad_queries) {
    const int dim = tile.head_dim;
    for (int first = 0; first < tile.queries; first += kLanes) {
      const Vec* columns = grad_queries + first / kWidth * round_up(dim, kRows) * kVecs + first % kWidth / kLanes;
      for (int d = 0; d < dim; d += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = columns[smaller(d + i, dim - 1) * kVecs];
        transpose(square);
        for (int i = 0; i < smaller(kLanes, tile.queries - first); ++i) {
          float* sum = tile.sums + (first + i) * padded_dim(dim) + d;
          store(sum, load(sum) + square[i] * tile.scale);
        }
      }
    }
  }

  static void accumulate(const GradientTile& tile, const KeyTile* key_tiles, int64_t count, void* memory,
                         MatrixUnit unit) {
    const int dim = tile.head_dim, queries = tile.queries;
    Scratch& scratch = *static_cast<Scratch*>(memory);
    Vec* grad_queries = reinterpret_cast<Vec*>(scratch.operand(kOperands, dim));
    Pack::channels_as_lanes(tile.query, queries, dim, scratch.operand(kQueryChannels, dim));
    Pack::tokens_as_lanes(tile.query, queries, dim, tile.scale < 0, scratch.operand(kQueryLanes, dim));
    Pack::channels_as_lanes(tile.grad_out, queries, dim, scratch.operand(kUpstreamChannels, dim));
    Pack::tokens_as_lanes(tile.grad_out, queries, dim, false, scratch.operand(kUpstreamLanes, dim));
    read_terms(tile, scratch.panels);
    __builtin_memset(grad_queries, 0, round_up(queries, kWidth) * round_up(dim, kRows) * sizeof(float));

    for (int64_t i = 0; i < count; ++i) add_pair(tile, key_tiles[i], scratch, grad_queries, unit);

    add_to_sums(tile, grad_queries);
    for (int q = 0; q < queries; ++q) {
      tile.terms[q].share = scratch.panels[q / kWidth].share[q % kWidth / kLanes][q % kLanes];
    }
  }

  static void write_queries(const GradientTile& tile) {
    for (int q = 0; q < tile.queries; ++q) {
      convert_row(row_of<T>(tile.grad_query, q), tile.sums + q * padded_dim(tile.head_dim), tile.head_dim);
    }
  }

  static void write_keys(const KeyGradients& tile) {
    const int dim = tile.head_dim, key_rows = round_up(tile.keys, kRows), vecs = sum_vecs(tile.keys, dim);
    const auto total = [&](int vec) {
      Vec sum{};
      for (int64_t copy = 0; copy < tile.copies; ++copy) {
        sum += read<Vec>(static_cast<const char*>(tile.sums) + copy * tile.copy_bytes + vec * sizeof(Vec));
      }
      return sum;
    };
    const auto write_rows = [&](Rows target, int first_vec, float factor) {
      for (int key = 0; key < tile.keys; ++key) {
        for (int d = 0; d < dim; d += kLanes) {
          const Vec sum = total(first_vec + (d / kWidth * key_rows + key) * kVecs + d % kWidth / kLanes) * factor;
          T* channels = row_of<T>(target, key) + d;
          d + kLanes <= dim ? store(channels, sum) : store_first(channels, sum, dim - d);
        }
      }
    };
    write_rows(tile.grad_key, 0, tile.scale);
    write_rows(tile.grad_value, vecs, 1);
    for (int key = 0; tile.grad_bias && key < tile.keys; key += kLanes) {
      store_first(tile.grad_bias + key, total(2 * vecs + key / kLanes), smaller(kLanes, tile.keys - key));
    }
  }
};

}  // namespace
}  // namespace mindiesd::cpu
