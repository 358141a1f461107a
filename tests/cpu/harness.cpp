// Runs one set of kernels without torch, so that they can run under an emulator or a sanitizer.
//
//   attention DTYPE QUERIES KEYS HEAD_SIZE SCALE   reads Q, K and V; writes the log-sum-exp and the output
//   rows DTYPE ROWS WIDTH INTERLEAVED              reads x, then a float32 row that is weight, cosine and sine at once;
//                                                  writes rope(layer_norm(x))
#include <cstdio>
#include <cstdlib>
#include <cstring>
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

std::vector<char> read_input(size_t bytes) {
  std::vector<char> data(bytes);
  if (std::fread(data.data(), 1, bytes, stdin) != bytes) std::exit(1);
  return data;
}

void run_layers(char** argv) {
  const int dtype = std::atoi(argv[1]), rows = std::atoi(argv[2]), width = std::atoi(argv[3]);
  const int64_t row_bytes = width * (dtype == 0 ? 4 : 2);
  auto x = read_input(rows * row_bytes), table = read_input(width * sizeof(float));
  std::vector<char> out(x.size());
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
  std::fwrite(out.data(), 1, out.size(), stdout);
}

void run_attention(char** argv) {
  const int dtype = std::atoi(argv[1]), queries = std::atoi(argv[2]), keys = std::atoi(argv[3]),
            dim = std::atoi(argv[4]);
  const AttentionKernel& kernel = tested_kernels.attention[dtype];
  const size_t row_bytes = dim * (dtype == 0 ? 4 : 2);
  auto query = read_input(queries * row_bytes), key = read_input(keys * row_bytes),
       value = read_input(keys * row_bytes);
  const auto rows = [&](std::vector<char>& data, int first) { return Rows{data.data() + first * row_bytes, dim}; };

  std::vector<KeyTile> tiles;
  for (int first = 0; first < keys; first += kTileKeys) {
    const int count = smaller(kTileKeys, keys - first);
    void* packed = poisoned(kernel.packed_bytes(count, dim));
    kernel.pack(rows(key, first), rows(value, first), count, dim, packed);
    tiles.push_back({packed, count});
  }
  std::vector<char> out(query.size());
  std::vector<float> lse(queries);
  void* scratch = poisoned(kernel.scratch_bytes(dim));
  for (int first = 0; first < queries; first += kTileQueries) {
    const QueryTile tile{
        rows(query, first),           rows(out, first), &lse[first], 1, smaller(kTileQueries, queries - first), dim,
        std::strtof(argv[5], nullptr)};
    kernel.attend(tile, tiles.data(), tiles.size(), scratch, plain_matrix_unit);
  }
  std::fwrite(lse.data(), sizeof(float), lse.size(), stdout);
  std::fwrite(out.data(), 1, out.size(), stdout);
}

}  // namespace

int main(int, char** argv) { (std::strcmp(argv[1], "rows") == 0 ? run_layers : run_attention)(argv + 1); }
