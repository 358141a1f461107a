// Block-sparse attention on the NPU: CANN's limits, the aclnn calls, and the rows that CANN leaves unwritten.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "npu/exec.h"
#include "ops/attention_operators.h"

namespace mindiesd::npu {
namespace {

constexpr int64_t kOffsetLimit = int64_t{1} << 32;
constexpr int64_t kNoWindow = std::numeric_limits<int32_t>::max();
constexpr int64_t kUnused = 0;
constexpr int64_t kFloat32Scores = 0, kRoundedScores = 4;  // values of innerPrecise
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

// Fills the query blocks for which `where(run)`, [samples, heads, q_blocks], is true.
template <typename Where>
void fill_blocks(const Attention& call, const at::Tensor& result, double value, Where where) {
  for (const SampleRun& run : call.runs) {
    if (run.q_len == 0) continue;
    const int64_t block = std::min(call.block_q, run.q_len);
    const at::Tensor tokens = where(run).unsqueeze(-1).expand({-1, -1, -1, block}).flatten(2).narrow(2, 0, run.q_len);
    call.queries_of(run, result).masked_fill_(tokens.unsqueeze(-1), value);
  }
}

// It must follow the call, because CANN may copy a buffer of its own over the whole output.
template <typename IsEmpty>
void fill_unwritten(const Attention& call, const at::Tensor& result, double value, IsEmpty is_empty) {
  fill_blocks(call, result, value, is_empty);
  fill_padding_rows(call, result, value);
}

// CANN trusts every value, and takes only a row's last entry for a short block. So a caller's rows are sorted, lose
// what is out of range, and name that block once.
BlockTables::Lists sorted_and_in_range(const Attention& call, const BlockTables::Lists& given) {
  const auto options = given.indices.options().dtype(at::kLong);
  const at::Tensor indices = at::empty(given.indices.sizes(), options),
                   counts = at::empty(given.counts.sizes(), options);
  const at::Tensor positions = at::arange(indices.size(2), given.counts.options());
  for (const SampleRun& run : call.runs) {
    // The NPU sorts floats on its vector cores, but not integers.
    const at::Tensor entries = call.rows_of(run, given.indices).transpose(1, 2).to(at::kFloat);
    const at::Tensor unused = positions.ge(call.rows_of(run, given.counts).transpose(1, 2).unsqueeze(-1));
    const at::Tensor ranked =
        std::get<0>(entries.masked_fill_(unused.logical_or_(entries.lt(0)), run.kv_blocks).sort());
    const int64_t whole_blocks = run.kv_len / call.block_kv;
    const at::Tensor kept = ranked.lt(whole_blocks).sum(-1);
    if (whole_blocks < run.kv_blocks) kept.add_(ranked.eq(whole_blocks).any(-1));
    call.rows_of(run, indices).transpose(1, 2).copy_(ranked.masked_fill_(ranked.ge(run.kv_blocks), -1));
    call.rows_of(run, counts).transpose(1, 2).copy_(kept);
  }
  return {indices, counts};
}

AttentionResult from_lists(const Attention& call, BlockTables::Lists tables) {
  check_plain_format(tables.indices, "select_idx");
  check_plain_format(tables.counts, "select_num_idx");
  if (call.query.numel() == 0 || call.key.numel() == 0 || tables.indices.numel() == 0) {
    return {at::zeros(call.query.sizes(), call.query.options()), filled_lse(call, kNotComputed)};
  }
  check_rainfusion_limits(call, tables);
  if (!call.has_own_tables) tables = sorted_and_in_range(call, tables);

  const PaddedOperands padded(call);
  const int64_t block_shape[] = {call.block_q, call.block_kv};
  EXEC_NPU_CMD(aclnnRainFusionAttention, padded.query, padded.key, padded.value, tables.indices.to(at::kLong),
               tables.counts.to(at::kLong), at::IntArrayRef(block_shape), nullptr, at::IntArrayRef(call.q_lens),
               at::IntArrayRef(call.kv_lens), nullptr, padded.layout, padded.layout, call.kv_heads, kUnused, call.scale,
               kFloat32Scores, kUnused, padded.out, nullptr);
  const at::Tensor out = padded.result();
  if (!call.has_own_tables) {
    fill_unwritten(call, out, 0, [&](const SampleRun& run) { return call.rows_of(run, tables.counts).le(0); });
  }
  return {out, filled_lse(call, kNotComputed)};
}

AttentionResult launch_with_mask(const Attention& call, const at::Tensor& mask, int64_t precision) {
  const bool wants_lse = call.wants_lse;
  const at::Tensor lse = filled_lse(call, wants_lse ? kNothingSelected : kNotComputed);
  const PaddedOperands padded(call);
  const int64_t block_shape[] = {call.block_q, call.block_kv};
  const at::IntArrayRef blocks = block_shape, q_lens = call.q_lens, kv_lens = call.kv_lens;
  const at::Tensor bytes = mask.view(at::kChar), lse_out = wants_lse ? lse.unsqueeze(-1) : at::Tensor();
  if (call.scales) {
    EXEC_NPU_CMD(aclnnBlockSparseAttentionV2, padded.query, padded.key, padded.value, bytes, nullptr, blocks, q_lens,
                 kv_lens, nullptr, call.scales.query, call.scales.key, call.scales.value, padded.layout, padded.layout,
                 call.kv_heads, kUnused, call.scale, precision, kUnused, kNoWindow, kNoWindow, int64_t{wants_lse},
                 padded.out, lse_out);
  } else {
    EXEC_NPU_CMD(aclnnBlockSparseAttention, padded.query, padded.key, padded.value, bytes, nullptr, blocks, q_lens,
                 kv_lens, nullptr, padded.layout, padded.layout, call.kv_heads, kUnused, call.scale, precision, kUnused,
                 kNoWindow, kNoWindow, int64_t{wants_lse}, padded.out, lse_out);
  }
  return {padded.result(), lse};
}

// Moving all keys alike changes no softmax, and takes from the scores the offset that would cost them most of their 16
// bits. The keys also shrink by a power of two, so that float16 holds their products wherever it holds the scores.
AttentionResult with_centred_keys(const Attention& call, const at::Tensor& mask) {
  const double factor = std::clamp(std::exp2(std::ceil(std::log2(std::abs(call.scale)))), 1.0 / 16, 0.5);
  Attention centred = call;
  centred.key = call.key.mul(factor);
  centred.scale /= factor;
  std::vector<at::Tensor> means;
  for (const SampleRun& run : call.runs) {
    const at::Tensor keys = call.keys_of(run, centred.key);
    keys.sub_(means.emplace_back(keys.mean(2, /*keepdim=*/true).nan_to_num_(0, 0, 0)));
  }
  const AttentionResult result = launch_with_mask(centred, mask, kRoundedScores);
  for (size_t i = 0; call.wants_lse && i < means.size(); ++i) {
    const at::Tensor mean = means[i].to(at::kFloat).repeat_interleave(call.q_heads / call.kv_heads, 1);
    const at::Tensor products = call.queries_of(call.runs[i], call.query).to(at::kFloat).mul_(mean).sum(3);
    call.queries_of(call.runs[i], result.lse).add_(products, centred.scale);
  }
  return result;
}

// Only some releases of CANN keep the 950's scores in float32, and none does for FP8.
AttentionResult launch_on_950(const Attention& call, const at::Tensor& mask) {
  static std::atomic<bool> rounds_scores = false;
  if (call.scales) return launch_with_mask(call, mask, kRoundedScores);
  if (rounds_scores) return with_centred_keys(call, mask);
  try {
    return launch_with_mask(call, mask, kFloat32Scores);
  } catch (const Refused&) {
    const AttentionResult result = with_centred_keys(call, mask);  // raises if the refusal had another cause
    rounds_scores = true;
    TORCH_WARN(
        "mindiesd: this release of CANN keeps sparse attention's scores in 16 bits on the 950, so the keys are centred "
        "first");
    return result;
  }
}

at::Tensor empty_rows(const SampleRun& run, const at::Tensor& mask) {
  return blocks_of(run, mask).any(-1).logical_not();
}

// The 950 can hang on a row that has no keys. So such a row gets block 0, and a sample without keys gets one.
AttentionResult without_empty_rows(const Attention& original, const at::Tensor& given) {
  Attention call = original;
  const at::Tensor mask = given.clone(at::MemoryFormat::Contiguous);
  for (const SampleRun& run : call.runs) {
    const at::Tensor rows = mask.narrow(0, run.first_sample, run.samples).narrow(2, 0, run.q_blocks);
    rows.select(3, 0).logical_or_(empty_rows(run, given));
  }
  if (std::ranges::min(call.kv_lens) > 0) return launch_on_950(call, mask);
  for (at::Tensor* operand : {&call.key, &call.value}) {
    if (!call.packed) break;  // a row of padding serves
    std::vector<at::Tensor> samples = operand->split_with_sizes(call.kv_lens);
    std::ranges::replace_if(
        samples, [](const at::Tensor& sample) { return sample.numel() == 0; }, operand->narrow(0, 0, 1));
    *operand = at::cat(samples);
  }
  std::ranges::replace(call.kv_lens, 0, 1);
  group_samples(call);
  return launch_on_950(call, mask);
}

AttentionResult from_mask(const Attention& call, const at::Tensor& mask) {
  if (call.query.numel() == 0 || call.key.numel() == 0) {
    return {at::zeros(call.query.sizes(), result_options(call)),
            filled_lse(call, call.wants_lse ? kNothingSelected : kNotComputed)};
  }
  const auto launch = call.has_own_tables ? launch_on_950 : without_empty_rows;
  const AttentionResult result = is_ascend950() ? launch(call, mask) : launch_with_mask(call, mask, kFloat32Scores);
  if (call.means) merge_means(call, mask, result);
  if (call.has_own_tables) return result;
  const auto is_empty = [&](const SampleRun& run) { return empty_rows(run, mask); };
  fill_unwritten(call, result.out, 0, is_empty);
  if (call.wants_lse) fill_unwritten(call, result.lse.unsqueeze(-1), kNothingSelected, is_empty);
  return result;
}

AttentionResult attend(const Attention& call, const BlockTables& tables) {
  check_limits(call);
  // Only the kernel that takes a mask exists on the 950, and only it computes the log-sum-exp.
  const bool takes_lists = !is_ascend950() && !call.wants_lse && !call.wants_mask_kernel;
  const AttentionResult result = takes_lists ? from_lists(call, tables.lists()) : from_mask(call, tables.mask());
  if (call.has_own_tables || !tables.has_lists()) return result;
  const auto is_bad = [&](const SampleRun& run) { return tables.bad_rows(run); };
  fill_blocks(call, result.out, kNotComputed, is_bad);
  if (call.wants_lse) fill_blocks(call, result.lse.unsqueeze(-1), kNotComputed, is_bad);
  return result;
}

// Returns nothing if CANN refuses the call. mindiesd/_npu/attend_backward.py then composes it.
std::vector<at::Tensor> attend_backward_cann(const at::Tensor& grad_out, const at::Tensor& query, const at::Tensor& key,
                                             const at::Tensor& value, const at::Tensor& out, const at::Tensor& lse,
                                             const at::Tensor& mask, at::IntArrayRef block_shape,
                                             at::IntArrayRef q_lens, at::IntArrayRef kv_lens, double scale) try {
  const auto like = [](const at::Tensor& x) { return at::empty(x.sizes(), x.options()); };
  const at::Tensor grad_query = like(query), grad_key = like(key), grad_value = like(value);
  const char* const layout = query.dim() == 3 ? "TND" : "BNSD";
  EXEC_NPU_CMD(aclnnBlockSparseAttentionGrad, grad_out, query, key, value, out, lse.unsqueeze(-1), mask, nullptr,
               block_shape, q_lens, kv_lens, layout, layout, key.size(1), kUnused, scale, kNoWindow, kNoWindow,
               grad_query, grad_key, grad_value);
  return {grad_query, grad_key, grad_value};
} catch (const Refused& refusal) {
  TORCH_WARN_ONCE("mindiesd: composing the gradient of sparse attention, which is far slower, because ", refusal.msg());
  return {};
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, PrivateUse1, m) { AttentionOperators<attend>::bind_mindie(m); }
TORCH_LIBRARY_IMPL(mindiesd, PrivateUse1, m) { AttentionOperators<attend, /*kTakesFp8=*/true>::bind_mindiesd(m); }
TORCH_LIBRARY_IMPL(mindiesd_internal, PrivateUse1, m) {
  AttentionOperators<attend>::bind_internal(m);
  m.impl("attend_backward_cann", &attend_backward_cann);
}

}  // namespace mindiesd::npu
