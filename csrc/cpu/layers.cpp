// The fused layers on the CPU: spreads rows over ATen's threads.
#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <algorithm>

#include "cpu/isa.h"
#include "ops/norm_rope_concat.h"

namespace mindiesd::cpu {
namespace {

constexpr int64_t kElementsPerThread = 32768;  // less is not worth waking one

// Faulting a fresh output in 4 KiB at a time takes longer than computing it.
void ask_for_huge_pages(const at::Tensor& out) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto begin = reinterpret_cast<uintptr_t>(out.storage().data()), end = begin + out.storage().nbytes();
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, last = end & -kHugePage;
  if (first + kHugePage < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

void run_grid(RowGrid& grid) {
  const Kernels& kernels = *current_instruction_set().kernels;
  const auto kernel = grid.narrow_type == at::kHalf ? kernels.rows_with_float16 : kernels.rows_with_bfloat16;
  RowProgram& program = grid.program;
  const int64_t width = program.out.size(-1), inner = grid.sizes[2];
  const auto tensors = program.operands();
  at::parallel_for(0, grid.sizes[0] * grid.sizes[1] * inner, ceil_div(kElementsPerThread, width), [&](int64_t row, int64_t end) {
    while (row < end) {
      const int64_t index[] = {row / inner / grid.sizes[1], row / inner % grid.sizes[1], row % inner};
      const auto operand = [&](size_t i) -> RowOperand {
        const at::Tensor& tensor = *tensors[i];
        if (!tensor.defined()) return {};
        const auto& strides = grid.strides[i];
        const int64_t offset = grid.offsets[i] + index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2];
        const int64_t item = tensor.element_size();
        return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) + offset * item, strides[2] * item, item == 4};
      };
      const int64_t rows = std::min(end - row, inner - index[2]);
      kernel({operand(0), operand(1), operand(2), operand(3), operand(4), operand(5), operand(6), operand(7), operand(8),
              operand(9), rows, width, static_cast<float>(program.epsilon), program.norm != Norm::kNone,
              program.norm == Norm::kLayer, program.rotation == Rotation::kInterleave, program.fast_gelu});
      row += rows;
    }
  });
}

void run_rows(const RowProgram& program) {
  ask_for_huge_pages(program.out);
  for_each_grid(program, run_grid);
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CPU, m) { bind_mindie_layers(m, run_rows); }

TORCH_LIBRARY_IMPL(mindiesd, CPU, m) {
  bind_mindiesd_layers(m, run_rows);
  bind_norm_rope_concat(m, run_rows);
}

}  // namespace mindiesd::cpu
