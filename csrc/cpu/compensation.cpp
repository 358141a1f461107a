// Adds the means of the unselected keys to a sparse result. mindiesd/rainfusion/compensation.py defines the operator.
#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "cpu/isa.h"
#include "cpu/operands.h"
#include "ops/check.h"

namespace mindiesd::cpu {
namespace {

// The log of each group's size. Groups do not cross blocks.
std::vector<float> log_group_sizes(int64_t keys, int64_t block, int64_t group) {
  std::vector<float> logs;
  for (int64_t start = 0; start < keys; start += block) {
    for (int64_t left = std::min(block, keys - start); left > 0; left -= group) {
      logs.push_back(std::log(static_cast<float>(std::min(left, group))));
    }
  }
  return logs;
}

at::Tensor pack_means(const AttentionKernel& kernel, const at::Tensor& keys, const at::Tensor& values) {
  const int64_t heads = keys.size(1), groups = keys.size(2), dim = keys.size(3), tiles = ceil_div(groups, kTileKeys);
  const int64_t tile_bytes = kernel.packed_bytes(kTileKeys, dim), count = keys.size(0) * heads * tiles;
  const at::Tensor packed = byte_buffer(count * tile_bytes).view({keys.size(0), heads, tiles, tile_bytes});
  uint8_t* const target = packed.data_ptr<uint8_t>();
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sample = i / tiles / heads, head = i / tiles % heads, first = i % tiles * kTileKeys;
      kernel.pack(rows_from(keys, sample, head, first), rows_from(values, sample, head, first),
                  std::min<int64_t>(kTileKeys, groups - first), dim, target + i * tile_bytes);
    }
  });
  return packed;
}

at::Tensor attend_to_means(const at::Tensor& given_query, const at::Tensor& keys, const at::Tensor& values,
                           const at::Tensor& kept, const at::Tensor& sparse, const at::Tensor& sparse_lse,
                           int64_t key_tokens, int64_t block, int64_t group, double scale) {
  check_activation(given_query, "query");
  for (const at::Tensor* operand : {&keys, &values, &sparse})
    check_alike(*operand, "each operand", given_query, "query");
  TORCH_CHECK(given_query.dim() == 4 && keys.dim() == 4 && block > 0 && group > 0);
  const at::Tensor query = with_contiguous_rows(given_query), earlier = with_contiguous_rows(sparse);
  const int64_t samples = query.size(0), heads = query.size(1), tokens = query.size(2), dim = query.size(3);
  const std::vector<float> log_sizes = log_group_sizes(key_tokens, block, group);
  const int64_t groups = log_sizes.size(), per_block = ceil_div(block, group), kv_heads = keys.size(1);
  const int64_t q_blocks = ceil_div(tokens, block), tiles_per_block = ceil_div(std::min(block, tokens), kTileQueries);
  TORCH_CHECK(dim > 0 && dim <= kMaxHeadDim && kv_heads > 0 && heads % kv_heads == 0 &&
              keys.sizes().equals({samples, kv_heads, groups, dim}) && values.sizes() == keys.sizes() &&
              kept.sizes().equals({samples, heads, q_blocks, ceil_div(key_tokens, block)}) &&
              sparse.sizes() == query.sizes() && sparse_lse.sizes().equals({samples, heads, tokens}) &&
              sparse_lse.scalar_type() == at::kFloat);

  const Kernels& kernels = *current_instruction_set().kernels;
  const AttentionKernel& kernel = attention_kernel(kernels, query.scalar_type());
  const at::Tensor packed = pack_means(kernel, with_contiguous_rows(keys), with_contiguous_rows(values));
  const at::Tensor out = at::empty_like(earlier), lse = at::empty_like(sparse_lse);
  const auto is_kept = kept.accessor<const int8_t, 4>();
  const int64_t tasks = samples * heads * q_blocks * tiles_per_block, scratch_bytes = kernel.scratch_bytes(dim);
  const int64_t workers = std::min<int64_t>(at::get_num_threads(), tasks);
  const at::Tensor scratch = byte_buffer(workers * scratch_bytes);
  uint8_t* const scratch_data = scratch.data_ptr<uint8_t>();
  std::atomic<int64_t> next{0};
  at::parallel_for(0, workers, 1, [&](int64_t worker, int64_t) {
    std::vector<float> bias(groups);
    std::vector<KeyTile> tiles;
    for (int64_t task = next++; task < tasks; task = next++) {
      const int64_t row = task / tiles_per_block, offset = task % tiles_per_block * kTileQueries;
      const int64_t sample = row / q_blocks / heads, head = row / q_blocks % heads, q_block = row % q_blocks;
      const int64_t first = q_block * block + offset, left = std::min(block - offset, tokens - first);
      if (left <= 0) continue;
      tiles.clear();
      for (int64_t start = 0; start < groups; start += kTileKeys) {
        const int count = std::min<int64_t>(kTileKeys, groups - start);
        bool is_needed = false;
        for (int64_t g = start; g < start + count; ++g) {
          const bool is_exact = is_kept[sample][head][q_block][g / per_block];
          bias[g] = is_exact ? -INFINITY : log_sizes[g];
          is_needed |= !is_exact;
        }
        const Rows tile = rows_from(packed, sample, head / (heads / kv_heads), start / kTileKeys);
        if (is_needed) tiles.push_back({tile.data, count, bias.data() + start});
      }
      const Rows lse_rows = rows_from(lse, sample, head, first);
      kernel.attend(
          {rows_from(query, sample, head, first), rows_from(out, sample, head, first),
           static_cast<float*>(lse_rows.data), lse_rows.stride, static_cast<int>(std::min<int64_t>(kTileQueries, left)),
           static_cast<int>(dim), static_cast<float>(scale), rows_from(earlier, sample, head, first),
           rows_from(sparse_lse, sample, head, first)},
          tiles.data(), tiles.size(), scratch_data + worker * scratch_bytes, aten_matrix_unit);
    }
    if (kernels.needs_matrix_unit) at::native::cpublas::brgemm_release();
  });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) { m.impl("attend_to_means", attend_to_means); }

}  // namespace mindiesd::cpu
