// Block-sparse attention: the checks and shapes that every device shares.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ops/check.h"

namespace mindiesd {

constexpr int64_t kMaxHeadDim = 256;
constexpr int64_t kMaxSampleTokens = int64_t{1} << 30;

// Consecutive samples of equal lengths. In either layout they form one strided [samples, heads, tokens, ...] view.
struct SampleRun {
  int64_t first_sample, samples;
  int64_t q_len, kv_len;
  int64_t q_blocks, kv_blocks;  // per sample
  int64_t first_query, first_key, first_table_row;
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
  int64_t inner_precise;

  // The run's part of a tensor laid out as the query, as the key, or as a selection table.
  at::Tensor queries_of(const SampleRun& run, const at::Tensor& tensor) const;
  at::Tensor keys_of(const SampleRun& run, const at::Tensor& tensor) const;
  at::Tensor rows_of(const SampleRun& run, const at::Tensor& table) const;  // [samples, heads, q_blocks, ...]

  std::vector<int64_t> mask_shape() const;
};

struct BlockTables {
  at::Tensor indices;  // [table_rows, q_heads, width]
  at::Tensor counts;   // [table_rows, q_heads]
};

using AttentionResult = std::tuple<at::Tensor, at::Tensor>;  // the output and its log-sum-exp

// The two operators spell the same arguments differently, and errors use the caller's spelling.
struct AttentionArgumentNames {
  const char *block_shape, *q_lens, *kv_lens, *kv_heads, *scale;
};

Attention check_attention(const AttentionArgumentNames& names, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, at::IntArrayRef block_shape, at::OptionalIntArrayRef q_lens,
                          at::OptionalIntArrayRef kv_lens, const std::string& q_layout, const std::string& kv_layout,
                          int64_t kv_heads, double scale, int64_t inner_precise);
BlockTables check_tables(const Attention& call, const at::Tensor& indices, const at::Tensor& counts);
at::Tensor check_mask(const Attention& call, const OptionalTensor& mask);  // boolean; absent means dense

// Both have the query's shape, the log-sum-exp without the last axis. Only BNSD padding rows are initialised.
AttentionResult allocate_result(const Attention& call);
void fill_padding_rows(const Attention& call, const at::Tensor& result, double value);

// A device provides `from_tables(call, tables)` and `from_mask(call, mask, wants_lse)`.
template <typename Device>
struct AttentionOperators {
  static AttentionResult rainfusion(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                    const at::Tensor& select_idx, const at::Tensor& select_num_idx,
                                    at::IntArrayRef blockshape, const OptionalTensor& attn_mask,
                                    at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens,
                                    const OptionalTensor& block_table, std::string q_layout, std::string kv_layout,
                                    int64_t head_num, int64_t mask_type, double scale, int64_t inner_precise,
                                    int64_t block_size) {
    check_absent(attn_mask, "attn_mask", "it is reserved");
    check_absent(block_table, "block_table", "it is reserved");
    CHECK_ARGUMENT(mask_type == 0, "mask_type is reserved and must be 0, got ", mask_type);
    CHECK_ARGUMENT(block_size == 0, "block_size is reserved and must be 0 (blockshape sets the blocks), got ",
                   block_size);
    const Attention call =
        check_attention({"blockshape", "actual_seq_qlen", "actual_seq_kvlen", "head_num", "scale"}, query, key, value,
                        blockshape, q_lens, kv_lens, q_layout, kv_layout, head_num, scale, inner_precise);
    return Device::from_tables(call, check_tables(call, select_idx, select_num_idx));
  }

  static AttentionResult block_sparse(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                      const OptionalTensor& mask, at::IntArrayRef block_shape, std::string q_layout,
                                      std::string kv_layout, int64_t kv_heads, double scale, int64_t inner_precise,
                                      at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens, int64_t lse_flag,
                                      const OptionalTensor& q_scale, const OptionalTensor& k_scale,
                                      const OptionalTensor& v_scale) {
    check_absent(q_scale, "q_dequant_scale", "FP8 attention is not supported");
    check_absent(k_scale, "k_dequant_scale", "FP8 attention is not supported");
    check_absent(v_scale, "v_dequant_scale", "FP8 attention is not supported");
    CHECK_ARGUMENT(lse_flag == 0 || lse_flag == 1, "softmax_lse_flag must be 0 or 1, got ", lse_flag);
    const Attention call = check_attention(
        {"block_shape", "actual_seq_lengths", "actual_seq_lengths_kv", "num_key_value_heads", "scale_value"}, query,
        key, value, block_shape, q_lens, kv_lens, q_layout, kv_layout, kv_heads, scale, inner_precise);
    auto [out, lse] = Device::from_mask(call, check_mask(call, mask), lse_flag == 1);
    return {out, lse.unsqueeze(-1)};
  }

  static void bind_mindie(torch::Library& m) { m.impl("rainfusionattention_mindie_sd", &rainfusion); }

  static void bind_mindiesd(torch::Library& m) {
    m.impl("rainfusionattention", &rainfusion);
    m.impl("block_sparse_attention", &block_sparse);
  }
};

}  // namespace mindiesd
