// Runs one set of kernels without torch, so that they can run under an emulator or a sanitizer.
//
//   attention DTYPE QUERIES KEYS HEAD_SIZE SCALE   reads Q, K and V; writes the log-sum-exp and the output
//   backward DTYPE QUERIES KEYS HEAD_SIZE SCALE    reads Q, K, V and the gradients of those two results; writes the
//                                                  gradients of Q, K and V
//   rows DTYPE ROWS WIDTH INTERLEAVED              reads x, then a float32 row that is weight, cosine and sine at once;
//                                                  writes rope(layer_norm(x))
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#ifdef MINDIESD_BF16_DOT
#include <immintrin.h>

// vdpbf16ps in AVX-512 arithmetic, for machines that lack it.
#define _mm512_dpbf16_ps(sum, a, b)                                                            \
  (sum + cast_bits<Vec>(cast_bits<Bits>(a) << 16) * cast_bits<Vec>(cast_bits<Bits>(b) << 16) + \
   cast_bits<Vec>(cast_bits<Bits>(a) & 0xffff0000) * cast_bits<Vec>(cast_bits<Bits>(b) & 0xffff0000))
#endif

#define MINDIESD_KERNELS tested_kernels
#include "cpu/kernels/kernels.cpp"

using namespace mindiesd::cpu;

namespace {

using Bytes = std::vector<char>;

void plain_matrix_unit(int m, int n, int k, bool accumulate, const void* a, const void* b, float* c) {
  const auto at = [](const void* data, int i) {
    return cast_bits<float>(uint32_t{static_cast<const uint16_t*>(data)[i]} << 16);
  };
  for (int i = 0; i < m * n; ++i) {
    if (!accumulate) c[i] = 0;
    for (int j = 0; j < k; ++j) c[i] += at(a, i / n * k + j) * at(b, (j / 2 * n + i % n) * 2 + j % 2);
  }
}

void* poisoned(size_t bytes) { return std::memset(std::aligned_alloc(kBufferAlignment, bytes), 0xff, bytes); }

Bytes read_input(size_t bytes) {
  Bytes data(bytes);
  if (std::fread(data.data(), 1, bytes, stdin) != bytes) std::exit(1);
  return data;
}

void write_output(const Bytes& data) { std::fwrite(data.data(), 1, data.size(), stdout); }

void run_layers(char** argv) {
  const int dtype = std::atoi(argv[1]), rows = std::atoi(argv[2]), width = std::atoi(argv[3]);
  const int64_t row_bytes = width * (dtype == 0 ? 4 : 2);
  auto x = read_input(rows * row_bytes), table = read_input(width * sizeof(float));
  Bytes out(x.size());
  RowBatch batch{};
  batch.x = {x.data(), row_bytes, dtype == 0};
  batch.out = {out.data(), row_bytes, dtype == 0};
  batch.weight = batch.cos = batch.sin = {table.data(), 0, true};
  batch.rows = rows;
  batch.width = width;
  batch.epsilon = 1e-5f;
  batch.normalises = batch.centres = true;
  batch.interleaved = std::atoi(argv[4]);
  (dtype == 1 ? tested_kernels.rows_with_float16 : tested_kernels.rows_with_bfloat16)(batch);
  write_output(out);
}

class Attention {
 public:
  explicit Attention(char** argv)
      : dtype_(std::atoi(argv[1])),
        queries_(std::atoi(argv[2])),
        keys_(std::atoi(argv[3])),
        dim_(std::atoi(argv[4])),
        scale_(std::strtof(argv[5], nullptr)),
        row_bytes_(dim_ * (dtype_ == 0 ? 4 : 2)),
        query_(read_input(queries_ * row_bytes_)),
        key_(read_input(keys_ * row_bytes_)),
        value_(read_input(keys_ * row_bytes_)),
        out_(query_.size()),
        lse_(queries_ * sizeof(float)) {
    const AttentionKernel& kernel = tested_kernels.attention[dtype_];
    const std::vector<KeyTile> tiles = pack(kernel);
    void* scratch = poisoned(kernel.scratch_bytes(dim_));
    for (int first = 0; first < queries_; first += kTileQueries) {
      const QueryTile tile{rows(query_, first),
                           rows(out_, first),
                           static_cast<float*>(numbers(lse_, first).data),
                           1,
                           smaller(kTileQueries, queries_ - first),
                           dim_,
                           scale_};
      kernel.attend(tile, tiles.data(), tiles.size(), scratch, plain_matrix_unit);
    }
  }

  void write_results() const {
    write_output(lse_);
    write_output(out_);
  }

  void write_gradients() {
    const BackwardKernel& kernel = tested_kernels.backward[dtype_];
    Bytes grad_lse = read_input(lse_.size()), grad_out = read_input(out_.size());
    Bytes grad_query(query_.size()), grad_key(key_.size()), grad_value(key_.size());
    std::vector<KeyTile> tiles = pack(kernel);
    for (KeyTile& tile : tiles) {
      const size_t bytes = kernel.sums_bytes(tile.keys, dim_);
      tile.sums = std::memset(poisoned(bytes), 0, bytes);
    }
    void* scratch = poisoned(kernel.scratch_bytes(dim_));
    for (int first = 0; first < queries_; first += kTileQueries) {
      const int count = smaller(kTileQueries, queries_ - first);
      std::vector<QueryTerms> terms(count);
      auto* sums = static_cast<float*>(poisoned(count * padded_dim(dim_) * sizeof(float)));
      const GradientTile tile{rows(query_, first),
                              rows(out_, first),
                              rows(grad_out, first),
                              rows(grad_query, first),
                              numbers(lse_, first),
                              numbers(grad_lse, first),
                              terms.data(),
                              sums,
                              count,
                              dim_,
                              scale_,
                              false};
      kernel.start(tile, tiles.data(), tiles.size(), scratch, plain_matrix_unit);
      for (const KeyTile& keys : tiles) kernel.accumulate(tile, &keys, 1, scratch, plain_matrix_unit);
      kernel.write_queries(tile);
    }
    for (int first = 0; first < keys_; first += kTileKeys) {
      const KeyTile& tile = tiles[first / kTileKeys];
      kernel.write_keys(
          {tile.sums, 1, 0, rows(grad_key, first), rows(grad_value, first), nullptr, tile.keys, dim_, scale_});
    }
    for (const Bytes* gradient : {&grad_query, &grad_key, &grad_value}) write_output(*gradient);
  }

 private:
  Rows rows(Bytes& data, int first) const { return {data.data() + first * row_bytes_, dim_}; }
  static Rows numbers(Bytes& data, int first) { return {data.data() + first * sizeof(float), 1}; }

  template <typename Kernel>
  std::vector<KeyTile> pack(const Kernel& kernel) {
    std::vector<KeyTile> tiles;
    for (int first = 0; first < keys_; first += kTileKeys) {
      const int count = smaller(kTileKeys, keys_ - first);
      void* packed = poisoned(kernel.packed_bytes(count, dim_));
      kernel.pack(rows(key_, first), rows(value_, first), count, dim_, packed);
      tiles.push_back({packed, count});
    }
    return tiles;
  }

  const int dtype_, queries_, keys_, dim_;
  const float scale_;
  const size_t row_bytes_;
  Bytes query_, key_, value_, out_, lse_;
};

}  // namespace

int main(int, char** argv) {
  const std::string_view job = argv[1];
  if (job == "rows") run_layers(argv + 1);
  if (job == "attention") Attention(argv + 1).write_results();
  if (job == "backward") Attention(argv + 1).write_gradients();
}
