// Block-sparse attention on the NPU: CANN's limits, the aclnn calls, and the rows that CANN leaves unwritten.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>

#include "npu/exec.h"
#include "ops/attention_operators.h"

namespace mindiesd::npu {
namespace {

constexpr int64_t kOffsetLimit = int64_t{1} << 32;
constexpr int64_t kNoWindow = std::numeric_limits<int32_t>::max();
constexpr int64_t kUnused = 0;
constexpr double kNotComputed = std::numeric_limits<double>::quiet_NaN();
constexpr double kNothingSelected = -std::numeric_limits<double>::infinity();

bool is_ascend950() { return chip() == Chip::k950; }

int64_t padded_head_dim(const Attention& call) { return call.head_dim <= 64 ? 64 : 128; }

void check_limits(const Attention& call) {
  CHECK_ARGUMENT(call.query.scalar_type() != at::kFloat, "query must be float16 or bfloat16 on the NPU, got Float");
  CHECK_ARGUMENT(call.head_dim <= 128, "query's head size must be at most 128 on the NPU, got ", call.head_dim);
  CHECK_ARGUMENT(!call.scales || is_ascend950(), "float8_e4m3fn inputs need an Ascend 950, and this chip is ",
                 chip_name());
  // CANN's own check asks for 16 with FP8 too, but MindIE-SD holds that its kernel needs 256.
  const int64_t multiple = call.scales ? 256 : is_ascend950() ? 16 : 128;
  CHECK_ARGUMENT(call.block_kv % multiple == 0,
                 "the key block size (blockshape[1] or block_shape[1]) must be a multiple of ", multiple, " on ",
                 chip_name(), ", got ", call.block_kv);
  check_plain_format(call.query, "query");
  check_plain_format(call.key, "key");
  check_plain_format(call.value, "value");
}

void check_rainfusion_limits(const Attention& call, const BlockTables::Lists& tables) {
  const int64_t group = call.q_heads / call.kv_heads;
  CHECK_ARGUMENT(group < 128 && 128 % group == 0,
                 "query heads per key head must be a power of two below 128 on the NPU, got ", group);
  CHECK_ARGUMENT(tables.indices.numel() < kOffsetLimit, "select_idx must have under 2^32 entries on the NPU, got ",
                 tables.indices.numel());
  const int64_t sample_elements = std::ranges::max(call.kv_lens) * call.kv_heads * padded_head_dim(call);
  CHECK_ARGUMENT(!call.packed || sample_elements < kOffsetLimit,
                 "one sample of key must have under 2^32 elements on the NPU, got ", sample_elements);
}

// 950 takes only 4. Elsewhere 1, a float16 softmax, exists only for float16 inputs.
int64_t accepted_precision(const Attention& call) {
  if (is_ascend950()) return 4;
  return call.inner_precise == 1 && call.query.scalar_type() == at::kHalf ? 1 : 0;
}

at::Tensor filled_lse(const Attention& call, double value) {
  return at::full(call.query.sizes().slice(0, call.query.dim() - 1), value, call.query.options().dtype(at::kFloat));
}

at::TensorOptions result_options(const Attention& call) {
  return call.scales ? call.query.options().dtype(at::kBFloat16) : call.query.options();
}

// The operands at a head size that CANN has kernels for. Zero channels change no score.
struct PaddedOperands {
  explicit PaddedOperands(const Attention& call)
      : head_dim(call.head_dim),
        padding(padded_head_dim(call) - head_dim),
        query(pad(call.query)),
        key(pad(call.key)),
        value(pad(call.value)),
        out(at::empty(query.sizes(), result_options(call))),
        layout(call.packed ? "TND" : "BNSD") {}

  at::Tensor pad(const at::Tensor& tensor) const {
    if (!padding) return tensor;
    if (tensor.scalar_type() == kFp8) return pad(tensor.view(at::kChar)).view(kFp8);  // CANN pads bytes everywhere
    return at::constant_pad_nd(tensor, {0, padding});
  }
  at::Tensor result() const { return padding ? out.narrow(-1, 0, head_dim).contiguous() : out; }

  const int64_t head_dim, padding;
  const at::Tensor query, key, value, out;
  const char* const layout;
};

// Fills what CANN leaves undefined: padding, and query blocks for which `is_empty(run)`, [samples, heads, q_blocks],
// is true. It must follow the call, because CANN may copy a buffer of its own over the whole output.
template <typename IsEmpty>
void fill_unwritten(const Attention& call, const at::Tensor& result, double value, IsEmpty is_empty) {
  for (const SampleRun& run : call.runs) {
    if (run.q_len == 0) continue;
    const int64_t block = std::min(call.block_q, run.q_len);
    const at::Tensor tokens =
        is_empty(run).unsqueeze(-1).expand({-1, -1, -1, block}).flatten(2).narrow(2, 0, run.q_len);
    call.queries_of(run, result).masked_fill_(tokens.unsqueeze(-1), value);
  }
  fill_padding_rows(call, result, value);
}

AttentionResult from_lists(const Attention& call, const BlockTables::Lists& tables, bool may_have_empty_rows) {
  check_plain_format(tables.indices, "select_idx");
  check_plain_format(tables.counts, "select_num_idx");
  if (call.query.numel() == 0 || call.key.numel() == 0 || tables.indices.numel() == 0) {
    return {at::zeros(call.query.sizes(), call.query.options()), filled_lse(call, kNotComputed)};
  }
  check_rainfusion_limits(call, tables);

  const PaddedOperands padded(call);
  const int64_t block_shape[] = {call.block_q, call.block_kv};
  EXEC_NPU_CMD(aclnnRainFusionAttention, padded.query, padded.key, padded.value, tables.indices.to(at::kLong),
               tables.counts.to(at::kLong), at::IntArrayRef(block_shape), nullptr, at::IntArrayRef(call.q_lens),
               at::IntArrayRef(call.kv_lens), nullptr, padded.layout, padded.layout, call.kv_heads, kUnused, call.scale,
               accepted_precision(call), kUnused, padded.out, nullptr);
  const at::Tensor out = padded.result();
  if (may_have_empty_rows) {
    fill_unwritten(call, out, 0, [&](const SampleRun& run) { return call.rows_of(run, tables.counts).le(0); });
  }
  return {out, filled_lse(call, kNotComputed)};
}

AttentionResult from_mask(const Attention& call, const at::Tensor& mask, bool may_have_empty_rows) {
  const bool wants_lse = call.wants_lse;
  const at::Tensor lse = filled_lse(call, wants_lse ? kNothingSelected : kNotComputed);
  if (call.query.numel() == 0 || call.key.numel() == 0)
    return {at::zeros(call.query.sizes(), result_options(call)), lse};

  const PaddedOperands padded(call);
  const int64_t block_shape[] = {call.block_q, call.block_kv};
  const at::IntArrayRef blocks = block_shape, q_lens = call.q_lens, kv_lens = call.kv_lens;
  const at::Tensor bytes = mask.view(at::kChar), lse_out = wants_lse ? lse.unsqueeze(-1) : at::Tensor();
  if (call.scales) {
    EXEC_NPU_CMD(aclnnBlockSparseAttentionV2, padded.query, padded.key, padded.value, bytes, nullptr, blocks, q_lens,
                 kv_lens, nullptr, call.scales.query, call.scales.key, call.scales.value, padded.layout, padded.layout,
                 call.kv_heads, kUnused, call.scale, accepted_precision(call), kUnused, kNoWindow, kNoWindow,
                 int64_t{wants_lse}, padded.out, lse_out);
  } else {
    EXEC_NPU_CMD(aclnnBlockSparseAttention, padded.query, padded.key, padded.value, bytes, nullptr, blocks, q_lens,
                 kv_lens, nullptr, padded.layout, padded.layout, call.kv_heads, kUnused, call.scale,
                 accepted_precision(call), kUnused, kNoWindow, kNoWindow, int64_t{wants_lse}, padded.out, lse_out);
  }
  const at::Tensor out = padded.result();
  if (!may_have_empty_rows) return {out, lse};
  const auto is_empty = [&](const SampleRun& run) { return blocks_of(run, mask).any(-1).logical_not(); };
  fill_unwritten(call, out, 0, is_empty);
  if (wants_lse) fill_unwritten(call, lse.unsqueeze(-1), kNothingSelected, is_empty);
  return {out, lse};
}

template <bool kMayHaveEmptyRows>
AttentionResult attend(const Attention& call, const BlockTables& tables) {
  check_limits(call);
  // Only the kernel that takes a mask exists on the 950, and only it computes the log-sum-exp.
  if (!is_ascend950() && !call.wants_lse && !call.wants_mask_kernel) {
    return from_lists(call, tables.lists(), kMayHaveEmptyRows);
  }
  const at::Tensor mask = tables.mask();
  const AttentionResult result = from_mask(call, mask, kMayHaveEmptyRows);
  if (call.means && result.out.numel() > 0) merge_means(call, mask, result);
  return result;
}

// mindiesd/_npu/attend_backward.py sends only what this kernel takes.
std::tuple<at::Tensor, at::Tensor, at::Tensor> attend_backward_cann(const at::Tensor& grad_out, const at::Tensor& query,
                                                                    const at::Tensor& key, const at::Tensor& value,
                                                                    const at::Tensor& out, const at::Tensor& lse,
                                                                    const at::Tensor& mask, at::IntArrayRef block_shape,
                                                                    at::IntArrayRef q_lens, at::IntArrayRef kv_lens,
                                                                    double scale) {
  const auto like = [](const at::Tensor& x) { return at::empty(x.sizes(), x.options()); };
  const at::Tensor grad_query = like(query), grad_key = like(key), grad_value = like(value);
  const char* const layout = query.dim() == 3 ? "TND" : "BNSD";
  EXEC_NPU_CMD(aclnnBlockSparseAttentionGrad, grad_out, query, key, value, out, lse.unsqueeze(-1), mask, nullptr,
               block_shape, q_lens, kv_lens, layout, layout, key.size(1), kUnused, scale, kNoWindow, kNoWindow,
               grad_query, grad_key, grad_value);
  return {grad_query, grad_key, grad_value};
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, PrivateUse1, m) { AttentionOperators<attend<true>>::bind_mindie(m); }
TORCH_LIBRARY_IMPL(mindiesd, PrivateUse1, m) { AttentionOperators<attend<true>, /*kTakesFp8=*/true>::bind_mindiesd(m); }
TORCH_LIBRARY_IMPL(mindiesd_internal, PrivateUse1, m) {
  AttentionOperators<attend<false>>::bind_internal(m);  // every method keeps a block for each row
  m.impl("attend_backward_cann", &attend_backward_cann);
}

}  // namespace mindiesd::npu
