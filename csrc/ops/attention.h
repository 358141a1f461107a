// Block-sparse attention: the checks and shapes that every device shares.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "ops/check.h"

namespace mindiesd {

constexpr int64_t kMaxHeadDim = 256;
constexpr int64_t kMaxSampleTokens = int64_t{1} << 30;
constexpr int64_t kScaledChannels = 128;

// Consecutive samples of equal lengths. In either layout they form one strided [samples, heads, tokens, ...] view.
struct SampleRun {
  int64_t first_sample, samples;
  int64_t q_len, kv_len;
  int64_t q_blocks, kv_blocks;  // per sample
  int64_t first_query, first_key, first_table_row;
};

// The keys of the blocks that are not selected take part as these. Each block is cut into groups of `group` keys.
struct Means {
  at::Tensor keys, values;  // [samples, kv_heads, groups, head_dim]
  at::Tensor bias;          // float32 [samples, kv_heads, groups], added to the scaled scores
  at::Tensor slope;  // [samples, kv_heads, head_dim, head_dim] or undefined; query @ slope is added to every mean value
  int64_t group = 0;

  explicit operator bool() const { return keys.defined(); }
};

// What FP8 operands are multiplied by: float32 [samples, heads, blocks, ceil(head_dim / kScaledChannels)].
struct Scales {
  at::Tensor query, key, value;

  explicit operator bool() const { return query.defined(); }
};

// A checked call, with defaults filled in.
struct Attention {
  at::Tensor query, key, value;
  bool packed;  // TND rather than BNSD
  int64_t q_heads, kv_heads, head_dim;
  int64_t block_q, block_kv;
  std::vector<int64_t> q_lens, kv_lens;
  std::vector<SampleRun> runs;
  int64_t table_rows;
  double scale;
  bool has_own_tables = false;     // from one of our methods: every value is valid, and every row has a block
  bool wants_lse = false;          // otherwise a device may leave it NaN
  bool wants_mask_kernel = false;  // where a device has one kernel for masks and one for lists
  Means means;                     // only in BNSD without padding, and with square blocks
  Scales scales;                   // only in BNSD, and only for a device that takes FP8

  // The run's part of a tensor laid out as the query, as the key, or as a selection table.
  at::Tensor queries_of(const SampleRun& run, const at::Tensor& tensor) const;
  at::Tensor keys_of(const SampleRun& run, const at::Tensor& tensor) const;
  at::Tensor rows_of(const SampleRun& run, const at::Tensor& table) const;  // [samples, heads, q_blocks, ...]

  std::vector<int64_t> mask_shape() const;
};

struct AttentionResult {
  at::Tensor out, lse;
};

// What a backward pass gets beside the call.
struct SavedResult {
  at::Tensor out, lse, grad_out, grad_lse;
  bool has_other_keys = false;  // the result also covers keys that are not being differentiated
};

// A call as an operator received it.
struct AttentionArguments {
  const at::Tensor &query, &key, &value;
  at::IntArrayRef block_shape;
  at::OptionalIntArrayRef q_lens{}, kv_lens{};
  std::string q_layout = "BNSD", kv_layout = "BNSD";
  int64_t kv_heads = 1;
  double scale;
  bool may_be_fp8 = false;
};

// The operators spell the same arguments differently, and errors use the caller's spelling.
struct AttentionArgumentNames {
  const char *block_shape, *q_lens, *kv_lens, *kv_heads, *scale;
};

Attention check_attention(const AttentionArguments& given, const AttentionArgumentNames& names);
void group_samples(Attention& call);  // finds its runs and table rows from its lengths
// For the internal operators, where the query's rank gives the layout.
Attention check_step(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     at::IntArrayRef block_shape, at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens,
                     double scale);
void check_saved_result(const Attention& call, const SavedResult& saved);
at::Tensor in_dtype_of(const at::Tensor& query, const OptionalTensor& slope);  // without overflowing
void check_means(const Attention& call);

// Adds the call's means to a result over the blocks of `mask`, for devices whose attention kernel does not take them.
void merge_means(const Attention& call, const at::Tensor& mask, const AttentionResult& result);

// Both have the query's shape, the log-sum-exp without the last axis. Only BNSD padding rows are initialised.
AttentionResult allocate_result(const Attention& call);
void fill_padding_rows(const Attention& call, const at::Tensor& result, double value);

}  // namespace mindiesd
