// Hands tensors to the Hopper kernel. mindiesd/_cuda/attention.py decides which calls it can serve.
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "cuda/hopper/launch.h"

namespace mindiesd::hopper {
namespace {

View view_of(const at::Tensor& tensor) {
  View view{const_cast<void*>(tensor.const_data_ptr()), {}};
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) view.strides[axis] = tensor.stride(axis);
  return view;
}

Table table_of(const at::Tensor& tensor) { return {view_of(tensor), tensor.scalar_type() == at::kLong}; }

void attend_run(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const at::Tensor& indices,
                const at::Tensor& counts, const at::Tensor& out, const at::Tensor& lse, int64_t block_q,
                int64_t block_kv, double scale, bool may_have_bad_rows) {
  const Problem problem{.query = view_of(query),
                        .key = view_of(key),
                        .value = view_of(value),
                        .out = view_of(out),
                        .lse = view_of(lse),
                        .indices = table_of(indices),
                        .counts = table_of(counts),
                        .samples = static_cast<int>(query.size(0)),
                        .heads = static_cast<int>(query.size(1)),
                        .kv_heads = static_cast<int>(key.size(1)),
                        .q_len = static_cast<int>(query.size(2)),
                        .kv_len = static_cast<int>(key.size(2)),
                        .head_dim = static_cast<int>(query.size(3)),
                        .width = static_cast<int>(indices.size(3)),
                        .tiles_per_q_block = static_cast<int>(block_q / kTile),
                        .tiles_per_kv_block = static_cast<int>(block_kv / kTile),
                        .scale = static_cast<float>(scale),
                        .is_bfloat16 = query.scalar_type() == at::kBFloat16,
                        .may_have_bad_rows = may_have_bad_rows};
  const at::Tensor workspace = at::empty({workspace_bytes(problem)}, query.options().dtype(at::kByte));
  const auto stream = c10::cuda::getCurrentCUDAStream(query.device().index());
  const char* error = launch(problem, workspace.data_ptr(), query.device().index(), stream.stream());
  TORCH_CHECK(!error, "the Hopper attention kernel could not be launched: ", error);
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CUDA, m) { m.impl("attend_run_hopper", &attend_run); }

}  // namespace mindiesd::hopper
