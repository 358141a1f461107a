// Every operator's schema. Names, argument order and defaults in `mindie` and `mindiesd` are public interface.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>

namespace {

const std::string kRainFusionSignature =
    "(Tensor query, Tensor key, Tensor value, Tensor select_idx, Tensor select_num_idx, int[] blockshape, "
    "Tensor? attn_mask=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, Tensor? block_table=None, "
    "str q_input_layout='TND', str kv_input_layout='TND', int head_num=1, int mask_type=0, float scale=1.0, "
    "int inner_precise=1, int block_size=0) -> (Tensor, Tensor)";

void define(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  // Without this, backward() would only warn and leave the inputs with no gradient.
  library.impl(schema.substr(0, schema.find('(')).c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace

// MindIE-SD's names of December 2025.
TORCH_LIBRARY(mindie, m) { define(m, "rainfusionattention_mindie_sd" + kRainFusionSignature); }

TORCH_LIBRARY(mindiesd, m) {
  define(m, "rainfusionattention" + kRainFusionSignature);
  define(m,
         "block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor? block_sparse_mask=None, "
         "int[] block_shape=[128,128], str q_input_layout='BNSD', str kv_input_layout='BNSD', "
         "int num_key_value_heads=1, float scale_value=1.0, int inner_precise=0, int[]? actual_seq_lengths=None, "
         "int[]? actual_seq_lengths_kv=None, int softmax_lse_flag=0, Tensor? q_dequant_scale=None, "
         "Tensor? k_dequant_scale=None, Tensor? v_dequant_scale=None) -> (Tensor, Tensor)");
}

// Not public. Tensors are [samples, heads, tokens or blocks, ...] views, and the scale is positive.
TORCH_LIBRARY(mindiesd_internal, m) {
  for (const std::string name : {"attend_run", "attend_run_hopper"}) {
    m.def((name +
           "(Tensor query, Tensor key, Tensor value, Tensor indices, Tensor counts, Tensor(a!) out, Tensor(b!) lse, "
           "int block_q, int block_kv, float scale) -> ()")
              .c_str());
  }
}
