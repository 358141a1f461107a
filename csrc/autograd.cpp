// Gradients are in Python (mindiesd/_registry/gradients.py). This kernel keeps calls that need none out of Python,
// which would cost more than a small operator does.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

namespace mindiesd {
namespace {

bool needs_gradient(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) return false;
  const at::Tensor& tensor = argument.toTensor();
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

void route_gradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (std::any_of(stack->end() - op.schema().arguments().size(), stack->end(), needs_gradient)) {
    std::string twin = op.schema().name();
    twin = "mindiesd_autograd::" + twin.replace(twin.find("::"), 2, "_");
    c10::Dispatcher::singleton().findSchemaOrThrow(twin.c_str(), "").callBoxed(stack);
  } else {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
}

void bind_gradients(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) library.impl(name, torch::CppFunction::makeFromBoxedFunction<&route_gradients>());
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, Autograd, m) {
  bind_gradients(m, {"rainfusionattention_mindie_sd", "rope_mindie_sd", "adaln_mindie_sd"});
}

TORCH_LIBRARY_IMPL(mindiesd, Autograd, m) {
  bind_gradients(m, {"rainfusionattention", "block_sparse_attention", "rope", "adaln", "adaln_v2", "layernorm",
                     "rms_norm", "mul_add", "residual_gate_add", "fast_gelu", "norm_rope_concat"});
}

TORCH_LIBRARY_IMPL(mindiesd_internal, Autograd, m) {
  bind_gradients(m,
                 {"rainfusionattention_with_lse", "attend", "attend_8bit", "quantize_blocks", "pool_groups", "reorder",
                  "reorder_operands", "merge_and_undo", "attend_codes", "score_metric", "summarise_groups"});
}

}  // namespace mindiesd
