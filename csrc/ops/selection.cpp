#include "ops/selection.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "ops/interrupt.h"

namespace mindiesd {
namespace {

void check_table(const at::Tensor& table, const char* name, int64_t rank, const Attention& call) {
  CHECK_ARGUMENT(table.scalar_type() == at::kLong || table.scalar_type() == at::kInt, name,
                 " must be int32 or int64, got ", table.scalar_type());
  check_device(table, name, call.query, "query");
  CHECK_ARGUMENT(table.dim() == rank && table.size(0) == call.table_rows && table.size(1) == call.q_heads, name,
                 " must have shape [", call.table_rows, ", ", call.q_heads, rank == 3 ? ", width]" : "]",
                 " (query blocks of all samples, query heads), got ", table.sizes());
}

void check_pairs(at::IntArrayRef shape, const char* name) {
  double pairs = 1;  // cannot overflow
  for (const int64_t size : shape) pairs *= size;
  CHECK_ARGUMENT(pairs <= kMaxPairs, name, " may describe at most 2^32 pairs of blocks, got shape ", shape);
}

bool index_checks_requested() {
  const char* setting = std::getenv("MINDIESD_CHECK_INDICES");
  const std::string_view value = setting ? setting : "";
  TORCH_CHECK(value.empty() || value == "0" || value == "1", "MINDIESD_CHECK_INDICES must be 0 or 1, got '", value,
              "'");
  return value == "1";
}

// Reads the tables on the host.
void check_table_values(const Attention& call, const BlockTables::Lists& tables) {
  const at::Tensor host_indices = tables.indices.cpu().to(at::kLong), host_counts = tables.counts.cpu().to(at::kLong);
  const auto indices = host_indices.accessor<int64_t, 3>();
  const auto counts = host_counts.accessor<int64_t, 2>();
  const int64_t width = host_indices.size(2);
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
        }
      }
    }
  }
}

// Converts a few rows of a [samples, heads, q_blocks, ...] view at a time, because the temporaries are several times as
// large as either form. An accelerator gets fewer pieces, since it pays for each launch.
template <typename Convert>
void in_pieces(const at::Tensor& rows, Convert convert) {
  if (rows.numel() == 0) return;
  const int64_t pieces =
      rows.is_cpu() ? ceil_div(rows.numel(), 1 << 14) : std::min<int64_t>(32, ceil_div(rows.numel(), 1 << 20));
  const int64_t count = rows.size(2), step = ceil_div(count, pieces);
  for (int64_t first = 0; first < count; first += step) {
    convert([&](const at::Tensor& view) { return view.narrow(2, first, std::min(step, count - first)); });
    if (rows.is_cpu()) run_signal_handlers_if_due();
  }
}

// Fills `indices` with the columns that each row of `mask` keeps, and then -1. All are [samples, heads, q_blocks, ...].
void list_blocks(const at::Tensor& mask, const at::Tensor& indices, const at::Tensor& counts) {
  const int64_t columns = mask.size(3), width = indices.size(3);
  // The NPU sorts floats on its vector cores, but not integers.
  const at::Tensor numbers = at::arange(columns, mask.options().dtype(at::kFloat));
  if (columns < width) indices.fill_(-1);
  if (columns == 0) counts.zero_();
  in_pieces(mask, [&](const auto& piece) {
    const at::Tensor ranked = std::get<0>(at::sort(at::where(piece(mask), numbers, width)));
    piece(indices).narrow(3, 0, columns).copy_(ranked.masked_fill_(ranked.eq(width), -1));
    piece(counts).copy_(piece(mask).sum(-1));
  });
}

at::Tensor block_mask(const OptionalTensor& blocks, const OptionalTensor& counts, const at::Tensor& query,
                      const at::Tensor& key, at::IntArrayRef block_shape, at::OptionalIntArrayRef q_lens,
                      at::OptionalIntArrayRef kv_lens) {
  const Attention call = check_step(query, key, key, block_shape, q_lens, kv_lens, 1);
  return BlockTables::of(call, blocks, counts).mask().clone(at::MemoryFormat::Contiguous);
}

std::tuple<at::Tensor, at::Tensor> block_lists(const OptionalTensor& mask, const at::Tensor& query,
                                               const at::Tensor& key, at::IntArrayRef block_shape,
                                               at::OptionalIntArrayRef q_lens, at::OptionalIntArrayRef kv_lens) {
  const Attention call = check_step(query, key, key, block_shape, q_lens, kv_lens, 1);
  const auto [indices, counts] = BlockTables::of_mask(call, mask).lists();
  return {indices.contiguous(), counts};
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CompositeExplicitAutograd, m) {
  m.impl("block_mask", block_mask);
  m.impl("block_lists", block_lists);
  m.impl("list_blocks", list_blocks);
}

at::Tensor blocks_of(const SampleRun& run, const at::Tensor& mask) {
  return mask.narrow(0, run.first_sample, run.samples).narrow(2, 0, run.q_blocks).narrow(3, 0, run.kv_blocks);
}

BlockTables BlockTables::of_lists(const Attention& call, const at::Tensor& indices, const at::Tensor& counts) {
  check_table(indices, "select_idx", 3, call);
  check_table(counts, "select_num_idx", 2, call);
  check_pairs(indices.sizes(), "select_idx");
  BlockTables tables(call);
  tables.lists_ = {indices, counts};
  if (call.query.is_cpu() || index_checks_requested()) check_table_values(call, tables.lists_);
  return tables;
}

BlockTables BlockTables::of_mask(const Attention& call, const OptionalTensor& given) {
  BlockTables tables(call);
  const at::Tensor mask = or_undefined(given);
  if (!mask.defined()) return tables;
  const auto shape = call.mask_shape();
  CHECK_ARGUMENT(at::isIntegralType(mask.scalar_type(), /*includeBool=*/true),
                 "block_sparse_mask must be int8, another integer type or bool, got ", mask.scalar_type());
  check_device(mask, "block_sparse_mask", call.query, "query");
  CHECK_ARGUMENT(mask.sizes() == shape, "block_sparse_mask must have shape ", at::IntArrayRef(shape),
                 " (samples, query heads, query blocks, key blocks), got ", mask.sizes());
  CHECK_ARGUMENT(shape[3] <= kMaxMaskColumns, "block_sparse_mask may have at most ", kMaxMaskColumns,
                 " key blocks, got ", shape[3]);
  check_pairs(shape, "block_sparse_mask");
  tables.mask_ = mask.scalar_type() == at::kBool ? mask : mask.ne(0);
  return tables;
}

BlockTables BlockTables::of(const Attention& call, const OptionalTensor& blocks, const OptionalTensor& counts) {
  CHECK_ARGUMENT(blocks || !counts, "counts needs the lists in blocks, got None");
  return counts ? of_lists(call, *blocks, *counts) : of_mask(call, blocks);
}

BlockTables::Lists BlockTables::lists() const {
  if (lists_.indices.defined()) return lists_;
  const auto options = call_.query.options().dtype(at::kInt);
  const int64_t width = call_.mask_shape()[3];
  const at::Tensor counts = at::empty({call_.table_rows, call_.q_heads}, options);
  if (!mask_.defined()) {
    for (const SampleRun& run : call_.runs) call_.rows_of(run, counts).fill_(run.kv_blocks);
    return {at::arange(width, options).expand({call_.table_rows, call_.q_heads, width}), counts};
  }
  const at::Tensor indices = at::empty({call_.table_rows, call_.q_heads, width}, options);
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("mindiesd_internal::list_blocks", "")
                             .typed<decltype(list_blocks)>();
  for (const SampleRun& run : call_.runs) {
    op.call(blocks_of(run, mask_), call_.rows_of(run, indices), call_.rows_of(run, counts));
  }
  return {indices, counts};
}

at::Tensor BlockTables::bad_rows(const SampleRun& run) const {
  // In the tables' own order of axes, since the NPU would copy any other.
  const at::Tensor indices = call_.rows_of(run, lists_.indices).transpose(1, 2);
  const at::Tensor counts = call_.rows_of(run, lists_.counts).transpose(1, 2);
  const at::Tensor used = at::arange(indices.size(3), counts.options()).lt(counts.unsqueeze(-1));
  const at::Tensor outside = indices.lt(0).logical_or_(indices.ge(run.kv_blocks)).logical_and_(used);
  return outside.any(-1).logical_or_(counts.lt(0)).logical_or_(counts.gt(indices.size(3))).transpose(1, 2);
}

at::Tensor BlockTables::mask() const {
  if (mask_.defined()) return mask_;
  auto shape = call_.mask_shape();
  check_pairs(shape, "the selection, as a mask,");
  if (!lists_.indices.defined()) return at::ones(shape, call_.query.options().dtype(at::kBool));
  // The extra column receives every unused or invalid entry. The NPU scatters into int8 on its vector cores.
  const int64_t spare = shape[3]++;
  const at::Tensor mask = at::zeros(shape, call_.query.options().dtype(at::kChar));
  const at::Tensor positions = at::arange(lists_.indices.size(2), lists_.counts.options());
  for (const SampleRun& run : call_.runs) {
    const at::Tensor entries = call_.rows_of(run, lists_.indices), counts = call_.rows_of(run, lists_.counts);
    const at::Tensor rows = mask.narrow(0, run.first_sample, run.samples);
    in_pieces(entries, [&](const auto& piece) {
      const at::Tensor indices = piece(entries), unused = positions.ge(piece(counts).unsqueeze(-1));
      const at::Tensor skipped = unused.logical_or(indices.lt(0)).logical_or(indices.ge(run.kv_blocks));
      piece(rows).scatter_(-1, at::where(skipped, spare, indices).to(at::kLong), 1);
    });
  }
  return mask.narrow(3, 0, spare).view(at::kBool);
}

}  // namespace mindiesd
