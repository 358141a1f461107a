// Every operator's schema. Names, argument order and defaults in `mindie` and `mindiesd` are public interface.
#include <torch/library.h>

#include <string>

namespace {

struct Schema {
  std::string name, signature;
};

const std::string kAdaLayerNormArguments =
    "(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, float? epsilon=1e-5)";

const std::string kRainFusionSignature =
    "(Tensor query, Tensor key, Tensor value, Tensor select_idx, Tensor select_num_idx, int[] blockshape, "
    "Tensor? attn_mask=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, Tensor? block_table=None, "
    "str q_input_layout='TND', str kv_input_layout='TND', int head_num=1, int mask_type=0, float scale=1.0, "
    "int inner_precise=1, int block_size=0) -> (Tensor, Tensor)";

// MindIE-SD called these mindie::NAME_mindie_sd in December 2025, and mindiesd::NAME later. Both names work.
const Schema kUnderBothNames[] = {
    {"rainfusionattention", kRainFusionSignature},
    // query is x, key is the cosines and value is the sines.
    {"rope", "(Tensor query, Tensor key, Tensor value, int mode) -> Tensor"},
    {"adaln", kAdaLayerNormArguments + " -> Tensor"},
    {"la",
     "(Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, Tensor? alibi_mask=None, "
     "Tensor? drop_mask=None, float scale_value=1.0, int head_num=2, str input_layout='BNSD', float keep_prob=1.0, "
     "int pre_tokens=2147483647, int next_tokens=1, bool is_highPrecision=True) -> (Tensor, Tensor)"},
    {"la_preprocess", "(Tensor query, Tensor key, Tensor value, int align_len=256) -> (Tensor, Tensor, Tensor)"},
    {"matmulv2",
     "(Tensor input_x1, Tensor input_x2, Tensor? bias=None, Tensor? offset_w=None, bool? transpose_x1=False, "
     "bool? transpose_x2=False, int? offset_x=0) -> Tensor"},
    {"batchmatmulv2",
     "(Tensor input_x1, Tensor input_x2, Tensor? bias=None, Tensor? offset_w=None, bool? adj_x1=False, "
     "bool? adj_x2=False, int? offset_x=0) -> Tensor"},
    {"batchmatmulv3",
     "(Tensor x1, Tensor x2, Tensor? bias=None, Tensor? offset_w=None, bool? adj_x1=False, bool? adj_x2=False, "
     "int? offset_x=0, bool? enable_hf32=False) -> Tensor"},
    {"batchmatmulv3duo", "(Tensor x1, Tensor x2, Tensor? bias=None, Tensor? offset_w=None) -> Tensor"},
};

const Schema kUnderOneName[] = {
    {"block_sparse_attention",
     "(Tensor query, Tensor key, Tensor value, Tensor? block_sparse_mask=None, int[] block_shape=[128,128], "
     "str q_input_layout='BNSD', str kv_input_layout='BNSD', int num_key_value_heads=1, float scale_value=1.0, "
     "int inner_precise=0, int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None, int softmax_lse_flag=0, "
     "Tensor? q_dequant_scale=None, Tensor? k_dequant_scale=None, Tensor? v_dequant_scale=None) -> (Tensor, Tensor)"},
    {"adaln_v2", kAdaLayerNormArguments + " -> (Tensor, Tensor, Tensor)"},
    {"layernorm",
     "(Tensor input, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
     "int impl_mode=0) -> (Tensor, Tensor, Tensor)"},
    {"rms_norm", "(Tensor x, Tensor? weight=None, float epsilon=1e-06) -> Tensor"},
    {"fast_gelu", "(Tensor x) -> Tensor"},
    {"mul_add", "(Tensor a, Tensor b, Tensor c) -> Tensor"},
    {"residual_gate_add", "(Tensor x, Tensor y, Tensor gate) -> Tensor"},
    {"muls_add", "(Tensor x, Tensor y, float scale) -> Tensor"},
    {"norm_rope_concat",
     "(Tensor query, Tensor key, Tensor value, Tensor? encoder_query=None, Tensor? encoder_key=None, "
     "Tensor? encoder_value=None, Tensor? norm_query_weight=None, Tensor? norm_query_bias=None, "
     "Tensor? norm_key_weight=None, Tensor? norm_key_bias=None, Tensor? norm_added_query_weight=None, "
     "Tensor? norm_added_query_bias=None, Tensor? norm_added_key_weight=None, Tensor? norm_added_key_bias=None, "
     "Tensor? rope_sin=None, Tensor? rope_cos=None, int norm_type=0, int norm_added_type=0, int rope_type=0, "
     "int concat_order=0, float eps=1e-5, bool is_training=False) -> "
     "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"},
};

// Tensors are [samples, heads, tokens or blocks, ...] views, and the scale is positive.
const std::string kAttendRunArguments =
    "(Tensor query, Tensor key, Tensor value, Tensor indices, Tensor counts, Tensor(a!) out, Tensor(b!) lse, "
    "int block_q, int block_kv, float scale, bool may_have_bad_rows=True)";

const std::string kBlockingArguments = "Tensor query, Tensor key, int[] block_shape, int[]? q_lens, int[]? kv_lens";

const std::string kPackedArguments =
    "Tensor query, Tensor key, Tensor value, Tensor q_offsets, Tensor kv_offsets, bool causal, float scale";

const std::string kSightArguments = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? spans";

// The steps of attention. The module of mindiesd/_attention or mindiesd/sparse that a comment names describes them.
const Schema kSteps[] = {
    // attend.py
    {"attend",
     "(Tensor query, Tensor key, Tensor value, Tensor? blocks, Tensor? counts, Tensor? key_means, Tensor? value_means, "
     "Tensor? bias, Tensor? slope, SymInt block, int group, float scale, bool wants_lse) -> "
     "(Tensor, Tensor)"},
    {"attend_backward",
     "(Tensor grad_out, Tensor grad_lse, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse, Tensor? "
     "blocks, "
     "Tensor? counts, SymInt[] block_shape, int[]? q_lens, int[]? kv_lens, float scale, bool asked_for_lse, "
     "bool has_means=False) -> "
     "(Tensor, Tensor, Tensor)"},
    // attend_8bit.py
    {"attend_8bit",
     "(Tensor query, Tensor key, Tensor value, Tensor? blocks, Tensor? counts, Tensor? key_means, Tensor? value_means, "
     "Tensor? bias, Tensor? slope, SymInt block, float scale, str precision, bool rotate) -> Tensor"},
    // mix.py
    {"attend_codes",
     "(Tensor query, Tensor keys, Tensor key_scales, Tensor values, Tensor value_scales, Tensor centre, "
     "Tensor? blocks, Tensor? counts, SymInt length, SymInt block, float scale) -> (Tensor, Tensor)"},
    // block_scaling.py
    {"quantize_blocks", "(Tensor x, SymInt block) -> (Tensor, Tensor)"},
    {"dequantize_blocks", "(Tensor codes, Tensor scale, int block) -> Tensor"},
    // tables.py
    {"block_mask", "(Tensor? blocks, Tensor? counts, " + kBlockingArguments + ") -> Tensor"},
    {"block_lists", "(Tensor? mask, " + kBlockingArguments + ") -> (Tensor, Tensor)"},
    {"list_blocks", "(Tensor mask, Tensor(a!) indices, Tensor(b!) counts) -> ()"},
    // means.py
    {"pool_groups", "(Tensor key, Tensor value, SymInt block, int group) -> (Tensor, Tensor, Tensor)"},
    {"merge_means",
     "(Tensor(a!) out, Tensor(b!) lse, Tensor query, Tensor mask, Tensor key_means, Tensor value_means, Tensor bias, "
     "Tensor? slope, int block, int group, float scale) -> ()"},
    {"means_backward",
     "(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor query, Tensor key, Tensor blocks, "
     "Tensor? counts, Tensor key_means, Tensor value_means, Tensor bias, Tensor? slope, SymInt block, int group, "
     "float scale) -> Tensor[]"},
    // metric.py
    {"score_metric", "(Tensor x, Tensor? members, SymInt count, float mean_weight) -> Tensor"},
    // features.py
    {"token_features", "(Tensor x, Tensor? query, Tensor members, Tensor metric) -> Tensor"},
    // clusters.py
    {"cluster_tokens", "(Tensor features, Tensor members, SymInt block, int group) -> Tensor"},
    // summaries.py
    {"summarise_groups",
     "(Tensor key, Tensor value, Tensor metric, Tensor lengths, SymInt free_keys, SymInt block, int group, "
     "float scale) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"},
    {"summaries_backward",
     "(Tensor key, Tensor value, Tensor metric, Tensor lengths, Tensor grad_key_means, Tensor grad_value_means, "
     "Tensor grad_bias, Tensor grad_slope, SymInt free_keys, SymInt block, int group, float scale) -> "
     "(Tensor, Tensor, Tensor)"},
    // harmful_blocks.py
    {"block_harm",
     "(Tensor query_means, Tensor key_means, Tensor bias, Tensor harm, SymInt rows, SymInt columns, SymInt[] "
     "groups_per_block, float scale) -> Tensor"},
    {"harmful_blocks", "(Tensor harm, SymInt keep, SymInt rows, SymInt columns) -> Tensor"},
    // windows.py
    {"window_order",
     "(SymInt tokens, SymInt[] starts, SymInt[] frames, SymInt[] heights, SymInt[] widths, SymInt block, "
     "bool protect_first_frame, Device device) -> (Tensor, Tensor)"},
    // reorder.py
    {"reorder", "(Tensor x, Tensor source, bool undo, bool tokens_first) -> Tensor"},
    {"reorder_operands",
     "(Tensor query, Tensor key, Tensor value, Tensor q_source, Tensor k_source, SymInt q_block, SymInt? k_block, "
     "bool rounds) -> Tensor[]"},
    {"merge_and_undo",
     "(Tensor out, Tensor lse, Tensor source, bool tokens_first, Tensor query, Tensor mask, Tensor key_means, "
     "Tensor value_means, Tensor bias, Tensor? slope, SymInt block, int group, float scale) -> Tensor"},
    // best_blocks.py
    {"best_blocks",
     "(Tensor q_means, Tensor k_means, Tensor q_protected, Tensor k_protected, float scale, SymInt keep) -> Tensor[]"},
    // heaviest_blocks.py
    {"heaviest_blocks",
     "(Tensor query, Tensor key, SymInt block, float scale, float threshold, float sparsity, bool keep_sink) -> "
     "Tensor"},
    // dense/
    {"attend_densely",
     "(Tensor query, Tensor key, Tensor value, Tensor? mask, SymInt? causal_offset, float scale) -> Tensor"},
    {"attend_densely_with_lse", "(Tensor query, Tensor key, Tensor value, float scale) -> (Tensor, Tensor)"},
    {"attend_segments",
     "(Tensor query, Tensor key, Tensor value, int[] q_lens, int[] kv_lens, bool causal, float scale) -> Tensor"},
    // dense/packed.py
    {"attend_packed", "(" + kPackedArguments + ") -> Tensor"},
    {"attend_packed_backward", "(Tensor grad_out, " + kPackedArguments + ") -> (Tensor, Tensor, Tensor)"},
    // dense/non_finite.py
    {"spoiled_results", "(" + kSightArguments + ") -> Tensor"},
    {"spoiled_gradients", "(Tensor grad_out, " + kSightArguments + ") -> (Tensor, Tensor, Tensor)"},
};

// The products of quantised layers. mindiesd/_linear describes them.
const Schema kQuantizedLayers[] = {
    {"linear_int8", "(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias) -> Tensor"},
    {"linear_mxfp8", "(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias) -> Tensor"},
};

// How C++ and Python reach each other, and a device's kernels.
const Schema kLaunches[] = {
    // On A2 and A3 it takes another kernel than rainfusionattention, whose own computes no log-sum-exp.
    {"rainfusionattention_with_lse", kRainFusionSignature},
    {"run_signal_handlers", "() -> ()"},
    {"attend_run", kAttendRunArguments + " -> str"},
    {"attend_run_hopper", kAttendRunArguments + " -> ()"},
    {"attend_backward_cann",
     "(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse, Tensor mask, "
     "int[] block_shape, int[] q_lens, int[] kv_lens, float scale) -> Tensor[]"},
    // A RowGrid: see csrc/ops/rows.h.
    {"run_rows",
     "(Tensor?[] inputs, Tensor(a!) out, Tensor(b!)? mean, Tensor(c!)? rstd, int[] sizes, int[] strides, int norm, "
     "float epsilon, int rotation, bool fast_gelu) -> ()"},
};

void define(torch::Library& library, c10::ArrayRef<Schema> schemas, const std::string& suffix = "") {
  for (const Schema& schema : schemas) {
    library.def((schema.name + suffix + schema.signature).c_str(), {at::Tag::pt2_compliant_tag});
  }
}

}  // namespace

TORCH_LIBRARY(mindie, m) { define(m, kUnderBothNames, "_mindie_sd"); }

TORCH_LIBRARY(mindiesd, m) {
  define(m, kUnderBothNames);
  define(m, kUnderOneName);
}

TORCH_LIBRARY(mindiesd_internal, m) {
  define(m, kSteps);
  define(m, kQuantizedLayers);
  define(m, kLaunches);
}
