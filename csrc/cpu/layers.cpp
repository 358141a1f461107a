// The fused layers on the CPU: spreads rows over ATen's threads.
#include <ATen/Parallel.h>

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/pages.h"
#include "ops/norm_rope_concat.h"

namespace mindiesd::cpu {
namespace {

constexpr int64_t kElementsPerThread = 32768;  // less is not worth waking one

RowBatch first_row_of(RowGrid& grid) {
  const RowProgram& program = grid.program;
  const auto operand = [&, tensors = grid.program.operands()](size_t i) -> RowOperand {
    if (!tensors[i]->defined()) return {};
    const int64_t item = tensors[i]->element_size();
    char* data = static_cast<char*>(const_cast<void*>(tensors[i]->const_data_ptr()));
    return {data + grid.offsets[i] * item, grid.strides[i][2] * item, item == 4};
  };
  return {operand(0),
          operand(1),
          operand(2),
          operand(3),
          operand(4),
          operand(5),
          operand(6),
          operand(7),
          operand(8),
          operand(9),
          1,
          program.out.size(-1),
          static_cast<float>(program.epsilon),
          program.norm != Norm::kNone,
          program.norm == Norm::kLayer,
          program.rotation == Rotation::kInterleave,
          program.fast_gelu};
}

void run_grid(RowGrid& grid) {
  static constexpr RowOperand RowBatch::* kOperands[] = {
      &RowBatch::x,   &RowBatch::weight, &RowBatch::bias, &RowBatch::scale, &RowBatch::shift,
      &RowBatch::cos, &RowBatch::sin,    &RowBatch::out,  &RowBatch::mean,  &RowBatch::rstd};
  const Kernels& kernels = *current_instruction_set().kernels;
  const auto kernel = grid.narrow_type == at::kHalf ? kernels.rows_with_float16 : kernels.rows_with_bfloat16;
  const RowBatch origin = first_row_of(grid);
  const int64_t middle = grid.sizes[1], inner = grid.sizes[2];
  const auto run_range = [&](int64_t row, int64_t end) {
    RowBatch batch = origin;
    for (int64_t i = row / inner / middle, j = row / inner % middle, k = row % inner; row < end; k = 0) {
      for (size_t n = 0; n < RowProgram::kOperands; ++n) {
        const RowOperand& first = origin.*kOperands[n];
        const int64_t offset = i * grid.strides[n][0] + j * grid.strides[n][1] + k * grid.strides[n][2];
        if (first.data) (batch.*kOperands[n]).data = first.data + offset * (first.is_float32 ? 4 : 2);
      }
      batch.rows = std::min(end - row, inner - k);
      kernel(batch);
      row += batch.rows;
      if (++j == middle) j = 0, ++i;
    }
  };
  at::parallel_for(0, grid.sizes[0] * middle * inner, ceil_div(kElementsPerThread, origin.width), run_range);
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
