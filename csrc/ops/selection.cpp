#include "ops/selection.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cstdlib>
#include <string_view>

namespace mindiesd {

bool index_checks_requested() {
  const char* setting = std::getenv("MINDIESD_CHECK_INDICES");
  const std::string_view value = setting ? setting : "";
  TORCH_CHECK(value.empty() || value == "0" || value == "1", "MINDIESD_CHECK_INDICES must be 0 or 1, got '", value,
              "'");
  return value == "1";
}

void check_table_values(const Attention& call, const BlockTables& tables) {
  const at::Tensor host_indices = tables.indices.cpu().to(at::kLong), host_counts = tables.counts.cpu().to(at::kLong);
  const auto indices = host_indices.accessor<int64_t, 3>();
  const auto counts = host_counts.accessor<int64_t, 2>();
  const int64_t width = host_indices.size(2);
  const bool must_ascend = call.query.is_privateuseone();
  for (const SampleRun& run : call.runs) {
    for (int64_t row = run.first_table_row; row < run.first_table_row + run.samples * run.q_blocks; ++row) {
      for (int64_t head = 0; head < call.q_heads; ++head) {
        const int64_t count = counts[row][head];
        CHECK_ARGUMENT(count >= 0 && count <= width, "select_num_idx[", row, ", ", head,
                       "] must be between 0 and select_idx's width, ", width, ", got ", count);
        const auto blocks = indices[row][head];
        for (int64_t i = 0; i < count; ++i) {
          CHECK_ARGUMENT(blocks[i] >= 0 && blocks[i] < run.kv_blocks, "select_idx[", row, ", ", head, ", ", i,
                         "] must name one of its sample's ", run.kv_blocks, " key blocks, got ", blocks[i]);
          CHECK_ARGUMENT(!must_ascend || i == 0 || blocks[i] > blocks[i - 1], "select_idx[", row, ", ", head,
                         "] must be strictly ascending on the NPU, got ", blocks[i], " after ", blocks[i - 1]);
        }
      }
    }
  }
}

at::Tensor blocks_of(const SampleRun& run, const at::Tensor& mask) {
  return mask.narrow(0, run.first_sample, run.samples).narrow(2, 0, run.q_blocks).narrow(3, 0, run.kv_blocks);
}

BlockTables tables_from_mask(const Attention& call, const at::Tensor& mask) {
  const auto options = mask.options().dtype(at::kLong);
  // The extra column receives every unselected block.
  const int64_t spare = mask.size(3);
  const BlockTables tables{at::empty({call.table_rows, call.q_heads, spare + 1}, options),
                           at::empty({call.table_rows, call.q_heads}, options)};
  for (const SampleRun& run : call.runs) {
    const at::Tensor selected = blocks_of(run, mask);
    const at::Tensor slots = selected.cumsum(-1).sub_(1).masked_fill_(selected.logical_not(), spare);
    call.rows_of(run, tables.indices).scatter_(-1, slots, at::arange(run.kv_blocks, options).expand_as(slots));
    call.rows_of(run, tables.counts).copy_(selected.sum(-1));
  }
  return tables;
}

at::Tensor mask_from_tables(const Attention& call, const BlockTables& tables) {
  auto shape = call.mask_shape();
  // The extra column receives every unused or invalid entry.
  const int64_t spare = shape[3]++;
  const at::Tensor mask = at::zeros(shape, call.query.options().dtype(at::kChar));
  const at::Tensor positions = at::arange(tables.indices.size(2), tables.counts.options());
  for (const SampleRun& run : call.runs) {
    const at::Tensor indices = call.rows_of(run, tables.indices).to(at::kLong);
    const at::Tensor unused = positions.ge(call.rows_of(run, tables.counts).unsqueeze(-1));
    const at::Tensor skipped = unused.logical_or(indices.lt(0)).logical_or(indices.ge(run.kv_blocks));
    mask.narrow(0, run.first_sample, run.samples)
        .narrow(2, 0, run.q_blocks)
        .scatter_(-1, indices.masked_fill(skipped, spare), 1);
  }
  return mask.narrow(3, 0, spare).ne(0);
}

}  // namespace mindiesd
