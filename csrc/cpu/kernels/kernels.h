// The interface of the CPU kernels. They include no torch header and are compiled once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace mindiesd::cpu {

enum class Dtype { kFloat32, kFloat16, kBFloat16 };

constexpr int kMaxHeadDim = 256;
constexpr int kTileQueries = 128;
constexpr int kTileKeys = 128;
constexpr size_t kBufferAlignment = 64;

static constexpr int padded_dim(int dim) { return (dim + 31) / 32 * 32; }

// Rows of contiguous elements. The stride counts elements.
struct Rows {
  void* data;
  int64_t stride;
};

// Up to kTileKeys keys and their values, as `pack` wrote them.
struct KeyTile {
  const void* packed;
  int keys;
  const float* bias = nullptr;  // added to each key's scaled scores
  void* sums = nullptr;         // in the backward pass, where their gradients are added up
};

// Up to kTileQueries queries of one head, and where their results go.
struct QueryTile {
  Rows query, out;
  float* lse;
  int64_t lse_stride;
  int queries, head_dim;
  float scale;
  // If given, query @ slope is added to each value of the first `sloped_tiles` key tiles. `pack_slope` writes it.
  const void* slope = nullptr;
  int64_t sloped_tiles = 0;
};

// c[m][n] (+)= a[m][k] * b[k / 2][n][2] in bfloat16, every operand dense: a matrix unit, lent by the caller.
using MatrixUnit = void (*)(int m, int n, int k, bool accumulate, const void* a, const void* b, float* c);

// Buffers must be aligned to kBufferAlignment, and the sizes are multiples of it.
struct AttentionKernel {
  size_t (*packed_bytes)(int keys, int head_dim);
  size_t (*scratch_bytes)(int head_dim);
  void (*pack)(Rows key, Rows value, int keys, int head_dim, void* packed);
  void (*pack_slope)(Rows slope, int head_dim, void* packed);  // into at most packed_bytes(head_dim, head_dim)
  void (*attend)(const QueryTile& tile, const KeyTile* keys, int64_t key_tiles, void* scratch, MatrixUnit unit);
};

// What the backward pass knows of one query.
struct QueryTerms {
  float top, offset;  // a score's weight is 2 ^ ((score - top) * scale * log2(e) + offset)
  float slack;        // an exponent above this is taken for 0
  float mean;         // of its weights' gradients
  float grad_lse;
  float share;  // the sum of the weights that it gave to keys with a bias
};

// Up to kTileQueries queries of one head, in the backward pass.
struct GradientTile {
  Rows query, out, grad_out, grad_query;
  Rows lse, grad_lse;  // float32
  QueryTerms* terms;
  float* sums;  // [queries][padded_dim(head_dim)], where their gradient is added up
  int queries, head_dim;
  float scale;
  bool has_other_keys;  // which `out` and `lse` cover too
};

// One tile of keys, whose gradients are in `copies` sums that lie `copy_bytes` apart.
struct KeyGradients {
  const void* sums;
  int64_t copies, copy_bytes;
  Rows grad_key, grad_value;
  float* grad_bias;  // may be null
  int keys, head_dim;
  float scale;
};

// A tile of queries is started with all its keys, accumulated with each of them once, and written. The keys' sums start
// as zeros. Buffers are as for AttentionKernel.
struct BackwardKernel {
  using Step = void (*)(const GradientTile& tile, const KeyTile* keys, int64_t key_tiles, void* scratch,
                        MatrixUnit unit);

  size_t (*packed_bytes)(int keys, int head_dim);
  size_t (*sums_bytes)(int keys, int head_dim);
  size_t (*scratch_bytes)(int head_dim);
  void (*pack)(Rows key, Rows value, int keys, int head_dim, void* packed);
  Step start, accumulate;
  void (*write_queries)(const GradientTile& tile);
  void (*write_keys)(const KeyGradients& tile);
};

// The arithmetic of csrc/cpu/clusters.cpp, which cuts sets of tokens in two. `tokens` are numbers of rows.
constexpr int kFeatures = 32, kSampleTokens = 256, kRefinements = 4;

// One group of keys, for csrc/cpu/summaries.cpp. The two squares have rows of padded_dim(dim) floats, and that many
// rows.
constexpr int kMaxGroup = 32;
constexpr float kVarianceUnit = 4, kBiasGain = 3, kVariancePower = 1.25;  // as in sparse/clustered/summaries.py

struct Group {
  Rows key, value;
  int keys, free_keys, dim;
  const float* metric;  // folded on to its upper triangle
  float scale;
  void *key_mean, *value_mean;
  float *bias, *harm;
  float* covariance;  // receives the free keys' share
};

struct ClusterKernel {
  void (*project)(Rows features, const int32_t* tokens, int64_t count, float* out);
  // The scratch holds 2 * kMaxGroup * kMaxHeadDim floats, and is aligned to kBufferAlignment.
  void (*summarise)(const Group& group, void* scratch);
};

struct RowOperand {
  char* data;  // null if absent
  int64_t row_bytes;
  bool is_float32;
};

// Evenly spaced rows of a RowProgram, with the operands in its order.
struct RowBatch {
  RowOperand x, weight, bias, scale, shift, cos, sin, out, mean, rstd;
  int64_t rows, width;
  float epsilon;
  bool normalises, centres, interleaved, fast_gelu;
};

struct Kernels {
  void (*rows_with_float16)(const RowBatch&);
  void (*rows_with_bfloat16)(const RowBatch&);
  AttentionKernel attention[3];  // by Dtype
  BackwardKernel backward[3];
  ClusterKernel clusters[3];
  bool needs_matrix_unit;  // for bfloat16
};

extern const Kernels amx_kernels, avx512_bf16_kernels, avx512_kernels, avx2_kernels, sse2_kernels, neon_kernels;

}  // namespace mindiesd::cpu
