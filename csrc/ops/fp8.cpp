#include "ops/fp8.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace mindiesd {
namespace {

void check_scale(const at::Tensor& scale, const char* name, const at::Tensor& operand, int64_t block) {
  if (operand.scalar_type() != kFp8) {
    CHECK_ARGUMENT(!scale.defined(), name, " must be None unless query, key and value are float8_e4m3fn, but they are ",
                   operand.scalar_type());
    return;
  }
  CHECK_ARGUMENT(scale.defined(), name, " is needed with float8_e4m3fn inputs");
  CHECK_ARGUMENT(operand.dim() == 4, "q_input_layout must be 'BNSD' with float8_e4m3fn inputs, got 'TND'");
  check_device(scale, name, operand, "query");
  const int64_t sizes[] = {operand.size(0), operand.size(1), ceil_div(operand.size(2), block),
                           ceil_div(operand.size(3), kScaledChannels)};
  const at::IntArrayRef shape = sizes;
  CHECK_ARGUMENT(scale.scalar_type() == at::kFloat && scale.sizes() == shape, name, " must be float32 of shape ", shape,
                 ", one for each block of ", block, " tokens, got ", scale.scalar_type(), " of shape ", scale.sizes());
}

}  // namespace

void check_scales(const Attention& call) {
  check_scale(call.scales.query, "q_dequant_scale", call.query, call.block_q);
  check_scale(call.scales.key, "k_dequant_scale", call.key, call.block_kv);
  check_scale(call.scales.value, "v_dequant_scale", call.value, call.block_kv);
}

Attention dequantised(Attention call) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("mindiesd_internal::dequantize_blocks", "")
                             .typed<at::Tensor(const at::Tensor&, const at::Tensor&, int64_t)>();
  call.query = op.call(call.query, call.scales.query, call.block_q);
  call.key = op.call(call.key, call.scales.key, call.block_kv);
  call.value = op.call(call.value, call.scales.value, call.block_kv);
  call.scales = {};
  return call;
}

}  // namespace mindiesd
