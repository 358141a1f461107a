// The fused layers on CUDA: hands each grid of rows to the Triton kernel, through mindiesd_internal::run_rows.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <limits>

#include "ops/norm_rope_concat.h"

namespace mindiesd::cuda {
namespace {

// The kernel holds whole rows in registers, and numbers them in 32 bits.
constexpr int64_t kMaxWidth = 16384, kMaxRotatedWidth = 1024, kMaxRows = std::numeric_limits<int32_t>::max() / 2;

void launch_grid(RowGrid& grid) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mindiesd_internal::run_rows", "");
  const RowProgram& program = grid.program;
  std::vector<OptionalTensor> starts;
  std::vector<int64_t> strides;
  for (size_t i = 0; i < RowProgram::kOperands; ++i) {
    const at::Tensor& tensor = *grid.program.operands()[i];
    if (!tensor.defined()) {
      starts.emplace_back();
    } else {
      starts.emplace_back(tensor.as_strided({tensor.size(-1)}, {1}, tensor.storage_offset() + grid.offsets[i]));
    }
    strides.insert(strides.end(), grid.strides[i].begin(), grid.strides[i].end());
  }
  const c10::List<OptionalTensor> inputs(c10::ArrayRef<OptionalTensor>(starts).slice(0, RowProgram::kInputs));
  const auto outputs = starts.begin() + RowProgram::kInputs;
  torch::jit::Stack stack{inputs,
                          outputs[0],
                          outputs[1],
                          outputs[2],
                          at::IntArrayRef(grid.sizes),
                          strides,
                          static_cast<int64_t>(program.norm),
                          program.epsilon,
                          static_cast<int64_t>(program.rotation),
                          program.fast_gelu};
  op.callBoxed(stack);
}

void run_rows(const RowProgram& program) {
  const c10::DeviceGuard guard(program.out.device());
  const int64_t width = program.out.size(-1);
  if (width > (program.cos.defined() ? kMaxRotatedWidth : kMaxWidth) || program.out.numel() / width > kMaxRows) {
    TORCH_WARN_ONCE("mindiesd: a tensor of shape ", program.out.sizes(),
                    " is too large for the fused kernel; using ATen");
    return run_with_aten(program);
  }
  for_each_grid(program, launch_grid);
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CUDA, m) { bind_mindie_layers(m, run_rows); }

TORCH_LIBRARY_IMPL(mindiesd, CUDA, m) {
  bind_mindiesd_layers(m, run_rows);
  bind_norm_rope_concat(m, run_rows);
}

}  // namespace mindiesd::cuda
