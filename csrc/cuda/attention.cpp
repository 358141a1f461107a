// Block-sparse attention on CUDA. Each run of equal samples goes to mindiesd_internal::attend_run, which is written in
// Python because it chooses between the Hopper kernel and Triton. Nothing here needs the CUDA toolkit.
#include "ops/attention.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <cmath>
#include <limits>

#include "ops/selection.h"

namespace mindiesd::cuda {
namespace {

using TensorArgument = const at::Tensor&;
using AttendRun = void(TensorArgument query, TensorArgument key, TensorArgument value, TensorArgument indices,
                       TensorArgument counts, TensorArgument out, TensorArgument lse, int64_t block_q, int64_t block_kv,
                       double scale);

struct CudaAttention {
  static AttentionResult from_tables(const Attention& call, const BlockTables& tables) {
    static const auto attend_run =
        c10::Dispatcher::singleton().findSchemaOrThrow("mindiesd_internal::attend_run", "").typed<AttendRun>();
    const c10::DeviceGuard guard(call.query.device());
    const auto [out, lse] = allocate_result(call);
    // The kernels take the largest score for the heaviest, so the queries carry the scale's sign.
    const float scale = call.scale;
    const at::Tensor query = scale > 0 ? call.query : call.query.mul(scale < 0 ? -1 : 0);
    for (const SampleRun& run : call.runs) {
      if (run.q_len == 0 || call.q_heads == 0) continue;
      if (run.kv_len == 0 || tables.indices.size(2) == 0) {
        call.queries_of(run, out).zero_();
        call.queries_of(run, lse).fill_(-std::numeric_limits<double>::infinity());
        continue;
      }
      attend_run.call(call.queries_of(run, query), call.keys_of(run, call.key), call.keys_of(run, call.value),
                      call.rows_of(run, tables.indices), call.rows_of(run, tables.counts), call.queries_of(run, out),
                      call.queries_of(run, lse), call.block_q, call.block_kv, scale == 0 ? 1 : std::abs(scale));
    }
    return {out, lse};
  }

  static AttentionResult from_mask(const Attention& call, const at::Tensor& mask, bool /*wants_lse*/) {
    return from_tables(call, tables_from_mask(call, mask));
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CUDA, m) { AttentionOperators<CudaAttention>::bind_mindie(m); }
TORCH_LIBRARY_IMPL(mindiesd, CUDA, m) { AttentionOperators<CudaAttention>::bind_mindiesd(m); }

}  // namespace mindiesd::cuda
