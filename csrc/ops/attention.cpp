#include "ops/attention.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "ops/limits.h"

namespace mindiesd {
namespace {

void check_operand(const at::Tensor& tensor, const char* name, const at::Tensor& query, const std::string& layout) {
  CHECK_ARGUMENT(tensor.dim() == static_cast<int64_t>(layout.size()), name, " must have ", layout.size(),
                 " dimensions in the ", layout, " layout, got shape ", tensor.sizes());
  check_alike(tensor, name, query, "query");
  check_elements(tensor.sym_sizes(), name);
}

void check_operands(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const std::string& layout) {
  check_operand(query, "query", query, layout);
  check_operand(key, "key", query, layout);
  check_operand(value, "value", query, layout);
  CHECK_ARGUMENT(query.size(-1) >= 1 && query.size(-1) <= kMaxHeadDim, "query's head size must be between 1 and ",
                 kMaxHeadDim, ", got ", query.size(-1));
  CHECK_ARGUMENT(key.size(-1) == query.size(-1), "key must have query's head size, ", query.size(-1), ", got ",
                 key.size(-1));
  CHECK_ARGUMENT(value.sizes() == key.sizes(), "value must have key's shape, ", key.sizes(), ", got ", value.sizes());
  CHECK_ARGUMENT(key.size(1) >= 1 && query.size(1) % key.size(1) == 0, "key's head count must divide query's, ",
                 query.size(1), ", got ", key.size(1));
  CHECK_ARGUMENT(layout == "TND" || key.size(0) == query.size(0), "key must have query's batch size, ", query.size(0),
                 ", got ", key.size(0));
}

std::vector<int64_t> sample_lengths(at::OptionalIntArrayRef given, const char* name, const at::Tensor& tensor,
                                    bool packed) {
  const int64_t tokens = tensor.size(packed ? 0 : 2);
  const bool omitted = !given.has_value() || given->empty();
  const auto lengths = omitted ? std::vector<int64_t>(packed ? 1 : tensor.size(0), tokens) : given->vec();
  const at::IntArrayRef shown = lengths;
  for (const int64_t length : lengths) {
    CHECK_ARGUMENT(length >= 0 && length <= tokens, name,
                   " must hold per-sample (not cumulative) lengths between 0 and ", tokens, ", got ", shown);
    CHECK_ARGUMENT(length <= kMaxSampleTokens, name, ": a sample may have at most ", kMaxSampleTokens, " tokens, got ",
                   length);
  }
  if (packed) {
    const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
    const bool cumulative = lengths.back() == tokens && std::is_sorted(lengths.begin(), lengths.end());
    CHECK_ARGUMENT(total == tokens, name, " must sum to the ", tokens, " packed tokens, got ", shown,
                   cumulative ? ": these look cumulative, but each sample's own length is expected" : "");
  } else {
    CHECK_ARGUMENT(static_cast<int64_t>(lengths.size()) == tensor.size(0), name,
                   " must hold one length for each of the ", tensor.size(0), " samples, got ", shown);
  }
  return lengths;
}

at::Tensor unpack(const at::Tensor& tensor, int64_t first, int64_t samples, int64_t length) {
  return tensor.narrow(0, first, samples * length).unflatten(0, {samples, length}).transpose(1, 2);
}

}  // namespace

void group_samples(Attention& call) {
  call.runs.clear();
  int64_t query = 0, key = 0, row = 0;
  for (size_t sample = 0; sample < call.q_lens.size(); ++sample) {
    const int64_t q_len = call.q_lens[sample], kv_len = call.kv_lens[sample];
    if (call.runs.empty() || call.runs.back().q_len != q_len || call.runs.back().kv_len != kv_len) {
      call.runs.push_back({static_cast<int64_t>(sample), 0, q_len, kv_len, ceil_div(q_len, call.block_q),
                           ceil_div(kv_len, call.block_kv), query, key, row});
    }
    ++call.runs.back().samples;
    query += q_len;
    key += kv_len;
    row += call.runs.back().q_blocks;
  }
  call.table_rows = row;
}

at::Tensor Attention::queries_of(const SampleRun& run, const at::Tensor& tensor) const {
  return packed ? unpack(tensor, run.first_query, run.samples, run.q_len)
                : tensor.narrow(0, run.first_sample, run.samples).narrow(2, 0, run.q_len);
}

at::Tensor Attention::keys_of(const SampleRun& run, const at::Tensor& tensor) const {
  return packed ? unpack(tensor, run.first_key, run.samples, run.kv_len)
                : tensor.narrow(0, run.first_sample, run.samples).narrow(2, 0, run.kv_len);
}

at::Tensor Attention::rows_of(const SampleRun& run, const at::Tensor& table) const {
  return unpack(table, run.first_table_row, run.samples, run.q_blocks);
}

std::vector<int64_t> Attention::mask_shape() const {
  const int64_t queries = packed ? std::ranges::max(q_lens) : query.size(2);
  const int64_t keys = packed ? std::ranges::max(kv_lens) : key.size(2);
  return {static_cast<int64_t>(q_lens.size()), q_heads, ceil_div(queries, block_q), ceil_div(keys, block_kv)};
}

Attention check_attention(const AttentionArguments& given, const AttentionArgumentNames& names) {
  const auto& [query, key, value, block_shape, q_lens, kv_lens, q_layout, kv_layout, kv_heads, scale, may_be_fp8] =
      given;
  CHECK_ARGUMENT(q_layout == "TND" || q_layout == "BNSD", "q_input_layout must be 'TND' or 'BNSD', got '", q_layout,
                 "'");
  CHECK_ARGUMENT(kv_layout == q_layout, "kv_input_layout must equal q_input_layout, '", q_layout, "', got '", kv_layout,
                 "'");
  if (!may_be_fp8 || query.scalar_type() != at::kFloat8_e4m3fn) check_activation(query, "query");
  check_operands(query, key, value, q_layout);
  CHECK_ARGUMENT(kv_heads == 1 || kv_heads == key.size(1), names.kv_heads, " must be key's head count, ", key.size(1),
                 ", or the default 1, got ", kv_heads);
  CHECK_ARGUMENT(block_shape.size() == 2 && block_shape[0] > 0 && block_shape[1] > 0, names.block_shape,
                 " must be two positive sizes, got ", block_shape);
  CHECK_ARGUMENT(std::abs(scale) <= std::numeric_limits<float>::max() / 2, names.scale,
                 " must be finite in float32, got ", scale);

  Attention call;
  call.query = query;
  call.key = key;
  call.value = value;
  call.packed = q_layout == "TND";
  call.q_heads = query.size(1);
  call.kv_heads = key.size(1);
  call.head_dim = query.size(-1);
  // No sample is longer, so this changes no result, and token positions then fit 32 bits.
  call.block_q = std::min(block_shape[0], kMaxSampleTokens);
  call.block_kv = std::min(block_shape[1], kMaxSampleTokens);
  call.q_lens = sample_lengths(q_lens, names.q_lens, query, call.packed);
  call.kv_lens = sample_lengths(kv_lens, names.kv_lens, key, call.packed);
  CHECK_ARGUMENT(call.q_lens.size() == call.kv_lens.size(), names.q_lens, " and ", names.kv_lens,
                 " must describe the same number of samples, got ", call.q_lens.size(), " and ", call.kv_lens.size());
  call.scale = scale;
  group_samples(call);
  return call;
}

Attention check_step(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     at::IntArrayRef block_shape, at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens,
                     double scale) {
  const std::string layout = query.dim() == 3 ? "TND" : "BNSD";
  return check_attention({.query = query,
                          .key = key,
                          .value = value,
                          .block_shape = block_shape,
                          .q_lens = q_lens,
                          .kv_lens = kv_lens,
                          .q_layout = layout,
                          .kv_layout = layout,
                          .scale = scale},
                         {"block_shape", "q_lens", "kv_lens", "key", "scale"});
}

void check_saved_result(const Attention& call, const SavedResult& saved) {
  const auto check = [&](const at::Tensor& tensor, const char* name, at::ScalarType dtype, at::IntArrayRef shape) {
    check_device(tensor, name, call.query, "query");
    CHECK_ARGUMENT(tensor.scalar_type() == dtype && tensor.sizes() == shape, name, " must be ", dtype, " of shape ",
                   shape, ", got ", tensor.scalar_type(), " of shape ", tensor.sizes());
  };
  const at::IntArrayRef shape = call.query.sizes(), rows = shape.slice(0, shape.size() - 1);
  check(saved.out, "out", call.query.scalar_type(), shape);
  check(saved.grad_out, "grad_out", call.query.scalar_type(), shape);
  check(saved.lse, "lse", at::kFloat, rows);
  check(saved.grad_lse, "grad_lse", at::kFloat, rows);
}

at::Tensor in_dtype_of(const at::Tensor& query, const OptionalTensor& slope) {
  if (!slope) return {};
  const double most = std::numeric_limits<at::Half>::max();
  return (query.scalar_type() == at::kHalf ? slope->clamp(-most, most) : *slope).to(query.scalar_type());
}

void check_means(const Attention& call) {
  const Means& means = call.means;
  if (!means) return;
  const int64_t group = means.group;
  CHECK_ARGUMENT(means.values.defined() && means.bias.defined(), "key_means needs value_means and bias");
  check_between(group, "group", 1, kMaxSampleTokens);
  check_alike(means.keys, "key_means", call.query, "query");
  check_alike(means.values, "value_means", call.query, "query");
  check_device(means.bias, "bias", call.query, "query");
  const int64_t keys_in_all = call.key.size(2), block = call.block_kv;
  const int64_t groups = keys_in_all / block * ceil_div(block, group) + ceil_div(keys_in_all % block, group);
  const int64_t sizes[] = {call.key.size(0), call.kv_heads, groups, call.head_dim};
  const at::IntArrayRef shape = sizes;
  CHECK_ARGUMENT(means.keys.sizes() == shape && means.values.sizes() == shape,
                 "key_means and value_means must have shape ", shape, ", got ", means.keys.sizes(), " and ",
                 means.values.sizes());
  CHECK_ARGUMENT(means.bias.sizes() == shape.slice(0, 3) && means.bias.scalar_type() == at::kFloat,
                 "bias must be float32 of shape ", shape.slice(0, 3), ", got ", means.bias.scalar_type(), " of shape ",
                 means.bias.sizes());
  if (!means.slope.defined()) return;
  check_alike(means.slope, "slope", call.query, "query");
  CHECK_ARGUMENT(means.slope.sizes().equals({sizes[0], sizes[1], call.head_dim, call.head_dim}),
                 "slope must hold a square of the head size for each key head, got shape ", means.slope.sizes());
}

void merge_means(const Attention& call, const at::Tensor& mask, const AttentionResult& result) {
  using T = const at::Tensor&;
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("mindiesd_internal::merge_means", "")
                             .typed<void(T, T, T, T, T, T, T, const OptionalTensor&, int64_t, int64_t, double)>();
  const Means& means = call.means;
  op.call(result.out, result.lse, call.query, mask, means.keys, means.values, means.bias,
          means.slope.defined() ? OptionalTensor(means.slope) : std::nullopt, call.block_kv, means.group, call.scale);
}

void fill_padding_rows(const Attention& call, const at::Tensor& result, double value) {
  if (call.packed) return;
  for (const SampleRun& run : call.runs) {
    const int64_t padding = result.size(2) - run.q_len;
    if (padding > 0) result.narrow(0, run.first_sample, run.samples).narrow(2, run.q_len, padding).fill_(value);
  }
}

AttentionResult allocate_result(const Attention& call) {
  const auto shape = call.query.sizes();
  at::Tensor out = at::empty(shape, call.query.options());
  at::Tensor lse = at::empty(shape.slice(0, shape.size() - 1), call.query.options().dtype(at::kFloat));
  fill_padding_rows(call, out, 0);
  fill_padding_rows(call, lse, -std::numeric_limits<double>::infinity());
  return {out, lse};
}

}  // namespace mindiesd
