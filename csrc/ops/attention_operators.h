// The block-sparse attention operators. Each checks its arguments, and hands them to a device's one `attend`.
#pragma once

#include <torch/library.h>

#include <tuple>

#include "ops/fp8.h"
#include "ops/selection.h"

namespace mindiesd {

template <AttentionResult (*kAttend)(const Attention&, const BlockTables&), bool kTakesFp8 = false>
struct AttentionOperators {
  using TwoTensors = std::tuple<at::Tensor, at::Tensor>;

  template <bool kWantsLse>
  static TwoTensors rainfusion(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                               const at::Tensor& select_idx, const at::Tensor& select_num_idx,
                               at::IntArrayRef blockshape, const OptionalTensor& attn_mask,
                               at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens,
                               const OptionalTensor& block_table, std::string q_layout, std::string kv_layout,
                               int64_t head_num, int64_t mask_type, double scale, int64_t /*inner_precise*/,
                               int64_t block_size) {
    check_absent(attn_mask, "attn_mask", "it is reserved");
    check_absent(block_table, "block_table", "it is reserved");
    CHECK_ARGUMENT(mask_type == 0, "mask_type is reserved and must be 0, got ", mask_type);
    CHECK_ARGUMENT(block_size == 0, "block_size is reserved and must be 0 (blockshape sets the blocks), got ",
                   block_size);
    Attention call = check_attention({.query = query,
                                      .key = key,
                                      .value = value,
                                      .block_shape = blockshape,
                                      .q_lens = q_lens,
                                      .kv_lens = kv_lens,
                                      .q_layout = q_layout,
                                      .kv_layout = kv_layout,
                                      .kv_heads = head_num,
                                      .scale = scale},
                                     {"blockshape", "actual_seq_qlen", "actual_seq_kvlen", "head_num", "scale"});
    call.wants_lse = kWantsLse;
    const auto [out, lse] = kAttend(call, BlockTables::of_lists(call, select_idx, select_num_idx));
    return {out, lse};
  }

  static TwoTensors block_sparse(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                 const OptionalTensor& mask, at::IntArrayRef block_shape, std::string q_layout,
                                 std::string kv_layout, int64_t kv_heads, double scale, int64_t /*inner_precise*/,
                                 at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens, int64_t lse_flag,
                                 const OptionalTensor& q_scale, const OptionalTensor& k_scale,
                                 const OptionalTensor& v_scale) {
    CHECK_ARGUMENT(lse_flag == 0 || lse_flag == 1, "softmax_lse_flag must be 0 or 1, got ", lse_flag);
    Attention call = check_attention(
        {.query = query,
         .key = key,
         .value = value,
         .block_shape = block_shape,
         .q_lens = q_lens,
         .kv_lens = kv_lens,
         .q_layout = q_layout,
         .kv_layout = kv_layout,
         .kv_heads = kv_heads,
         .scale = scale,
         .may_be_fp8 = true},
        {"block_shape", "actual_seq_lengths", "actual_seq_lengths_kv", "num_key_value_heads", "scale_value"});
    call.scales = {or_undefined(q_scale), or_undefined(k_scale), or_undefined(v_scale)};
    check_scales(call);
    if (call.scales && !kTakesFp8) call = dequantised(call);
    call.wants_lse = lse_flag == 1;
    call.wants_mask_kernel = true;
    const auto [out, lse] = kAttend(call, BlockTables::of_mask(call, mask));
    return {out, lse.unsqueeze(-1)};
  }

  static TwoTensors internal(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                             const OptionalTensor& blocks, const OptionalTensor& counts,
                             const OptionalTensor& key_means, const OptionalTensor& value_means,
                             const OptionalTensor& bias, const OptionalTensor& slope, int64_t block, int64_t group,
                             double scale, bool wants_lse) {
    const int64_t block_shape[] = {block, block};
    Attention call =
        check_attention({.query = query, .key = key, .value = value, .block_shape = block_shape, .scale = scale},
                        {"block", "query", "key", "key", "scale"});
    call.means = {or_undefined(key_means), or_undefined(value_means), or_undefined(bias), in_dtype_of(query, slope),
                  group};
    check_means(call);
    call.has_own_tables = true;
    call.wants_lse = wants_lse || call.means;
    const auto [out, lse] = kAttend(call, BlockTables::of(call, blocks, counts));
    return {out, lse};
  }

  static void bind_mindie(torch::Library& m) { m.impl("rainfusionattention_mindie_sd", &rainfusion<false>); }

  static void bind_mindiesd(torch::Library& m) {
    m.impl("rainfusionattention", &rainfusion<false>);
    m.impl("block_sparse_attention", &block_sparse);
  }

  static void bind_internal(torch::Library& m) {
    m.impl("attend", &internal);
    m.impl("rainfusionattention_with_lse", &rainfusion<true>);
  }
};

}  // namespace mindiesd
