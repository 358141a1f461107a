// Laser attention and its preprocessing. The vendor's kernels are not part of CANN, so both are composed here.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/constant_pad_nd.h>

#include <limits>

#include "ops/attention.h"
#include "ops/layers.h"
#include "ops/limits.h"

namespace mindiesd {
namespace {

void check_four_axes(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  check_activation(query, "query");
  for (const auto& [name, tensor] : {std::pair{"query", &query}, std::pair{"key", &key}, std::pair{"value", &value}}) {
    check_alike(*tensor, name, query, "query");
    check_elements(tensor->sym_sizes(), name);
    CHECK_ARGUMENT(tensor->dim() == 4, name, " must have 4 dimensions, got shape ", tensor->sym_sizes());
    CHECK_ARGUMENT(tensor->sym_size(0) == query.sym_size(0) && tensor->sym_size(3) == query.sym_size(3), name,
                   " must have the batch size and head size of query, ", query.sym_sizes(), ", got ",
                   tensor->sym_sizes());
  }
}

// As in mindiesd/_attention/dense/checks.py.
void check_scores(const at::Tensor& query, const at::Tensor& key) {
  double scores = key.sym_size(2).maybe_as_int().value_or(1);
  for (const c10::SymInt& size : query.sym_sizes().slice(0, 3)) scores *= size.maybe_as_int().value_or(1);
  CHECK_ARGUMENT(scores < 0x1p46, "query and key must make fewer than 2^46 scores, got shapes ", query.sym_sizes(),
                 " and ", key.sym_sizes());
}

AttentionResult dense_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, double scale) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("mindiesd_internal::attend_densely_with_lse", "");
  torch::jit::Stack stack{query, key, value, scale};
  op.callBoxed(stack);
  return {stack[0].toTensor(), stack[1].toTensor()};
}

// Returns the log-sum-exp first.
template <bool kFloatResult>
std::tuple<at::Tensor, at::Tensor> laser_attention(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value, const OptionalTensor& atten_mask,
                                                   const OptionalTensor& alibi_mask, const OptionalTensor& drop_mask,
                                                   double scale, int64_t head_num, std::string layout, double keep_prob,
                                                   int64_t pre_tokens, int64_t /*next_tokens*/,
                                                   bool /*high_precision*/) {
  check_absent(atten_mask, "atten_mask", "laser attention has no mask (attention_forward has)");
  check_absent(alibi_mask, "alibi_mask", "laser attention has no bias");
  check_absent(drop_mask, "drop_mask", "laser attention has no dropout");
  CHECK_ARGUMENT(keep_prob == 1, "keep_prob must be 1 because laser attention has no dropout, got ", keep_prob);
  CHECK_ARGUMENT(layout == "BNSD", "input_layout must be 'BNSD', got '", layout, "'");
  check_four_axes(query, key, value);
  CHECK_ARGUMENT(value.sym_sizes() == key.sym_sizes(), "value must have key's shape, ", key.sym_sizes(), ", got ",
                 value.sym_sizes());
  CHECK_ARGUMENT(key.sym_size(1) > 0 && query.sym_size(1) % key.sym_size(1) == 0,
                 "key's head count must divide query's, ", query.sym_size(1), ", got ", key.sym_size(1));
  CHECK_ARGUMENT(head_num == 2 || query.sym_size(1) == head_num, "head_num must be query's head count, ",
                 query.sym_size(1), ", or the default 2, got ", head_num);
  CHECK_ARGUMENT(query.sym_size(3) >= 1 && query.sym_size(3) <= kMaxHeadDim, "query's head size must be between 1 and ",
                 kMaxHeadDim, ", got ", query.sym_size(3));
  check_scores(query, key);
  const int64_t padding = pre_tokens == std::numeric_limits<int32_t>::max() ? 0 : pre_tokens;
  CHECK_ARGUMENT(padding == 0 || (padding > 0 && key.sym_size(2) > padding),
                 "pre_tokens counts padded keys and must be below their number, ", key.sym_size(2), ", got ",
                 pre_tokens);
  const c10::SymInt keys = key.sym_size(2) - padding;
  const auto [out, lse] = dense_attention(query, key.narrow_symint(2, 0, keys), value.narrow_symint(2, 0, keys), scale);
  const at::ScalarType type = kFloatResult ? at::kFloat : out.scalar_type();
  return {lse.to(type), out.to(type)};
}

ThreeTensors laser_preprocess(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              int64_t align_len) {
  check_four_axes(query, key, value);
  check_between(align_len, "align_len", 1, kMaxSampleTokens);
  const auto prepare = [&](const at::Tensor& x) {
    const c10::SymInt padding = (x.sym_size(1) + (align_len - 1)) / align_len * align_len - x.sym_size(1);
    check_elements({x.sym_size(0), x.sym_size(2), x.sym_size(1) + padding, x.sym_size(3)},
                   "a result padded to align_len");
    return at::constant_pad_nd_symint(x.transpose(1, 2).to(at::kHalf), {0, 0, 0, padding}).contiguous();
  };
  return {prepare(query), prepare(key), prepare(value)};
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CompositeImplicitAutograd, m) {
  m.impl("la_mindie_sd", &laser_attention<false>);
  m.impl("la_preprocess_mindie_sd", &laser_preprocess);
}

TORCH_LIBRARY_IMPL(mindiesd, CompositeImplicitAutograd, m) {
  m.impl("la", &laser_attention<true>);
  m.impl("la_preprocess", &laser_preprocess);
}

}  // namespace mindiesd
