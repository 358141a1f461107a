// Block-sparse attention on CUDA. mindiesd/_cuda/attention.py chooses a kernel for each run of equal samples. Nothing
// here needs the CUDA toolkit.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>

#include "ops/attention_operators.h"

namespace mindiesd::cuda {
namespace {

// Python launches a Triton kernel itself. A C++ kernel it only names, so that no call enters C++ a second time.
void launch_run(torch::jit::Stack arguments) {
  static const auto attend_run = c10::Dispatcher::singleton().findSchemaOrThrow("mindiesd_internal::attend_run", "");
  torch::jit::Stack answer = arguments;
  attend_run.callBoxed(answer);
  const std::string& kernel = answer[0].toStringRef();
  if (!kernel.empty()) c10::Dispatcher::singleton().findSchemaOrThrow(kernel.c_str(), "").callBoxed(arguments);
}

AttentionResult attend(const Attention& call, const BlockTables& tables) {
  const c10::DeviceGuard guard(call.query.device());
  const auto [indices, counts] = tables.lists();
  const AttentionResult result = allocate_result(call);
  // The kernels take the largest score for the heaviest, so the queries carry the scale's sign.
  const float scale = call.scale;
  const at::Tensor query = scale > 0 ? call.query : call.query.mul(scale < 0 ? -1 : 0);
  for (const SampleRun& run : call.runs) {
    if (run.q_len == 0 || call.q_heads == 0) continue;
    const at::Tensor out = call.queries_of(run, result.out), lse = call.queries_of(run, result.lse);
    if (run.kv_len == 0 || indices.size(2) == 0) {
      // There is nothing to name, so any count but 0 makes a bad row.
      const at::Tensor rows = at::arange(run.q_len, counts.options().dtype(at::kLong)).floor_divide(call.block_q);
      const at::Tensor is_bad = call.rows_of(run, counts).ne(0).index_select(2, rows);
      out.zero_().masked_fill_(is_bad.unsqueeze(3), NAN);
      lse.fill_(-INFINITY).masked_fill_(is_bad, NAN);
      continue;
    }
    launch_run({call.queries_of(run, query), call.keys_of(run, call.key), call.keys_of(run, call.value),
                call.rows_of(run, indices), call.rows_of(run, counts), out, lse, call.block_q, call.block_kv,
                scale == 0 ? 1.0 : std::abs(double{scale}), tables.has_lists() && !call.has_own_tables});
  }
  if (call.means && result.out.numel() > 0) merge_means(call, tables.mask(), result);
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CUDA, m) { AttentionOperators<attend>::bind_mindie(m); }
TORCH_LIBRARY_IMPL(mindiesd, CUDA, m) { AttentionOperators<attend>::bind_mindiesd(m); }
TORCH_LIBRARY_IMPL(mindiesd_internal, CUDA, m) { AttentionOperators<attend>::bind_internal(m); }

}  // namespace mindiesd::cuda
