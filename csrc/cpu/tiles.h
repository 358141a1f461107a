// Cuts blocks into the tiles that the attention kernels take, and finds those that a block of queries attends to.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "cpu/operands.h"
#include "ops/selection.h"

namespace mindiesd::cpu {

// Tiles are numbered through the blocks, and none crosses a block's end.
class Tiling {
 public:
  struct Tile {
    int64_t block, first;
    int size;
  };

  Tiling(int64_t tokens, int64_t block, int most)
      : tokens_(tokens), block_(block), most_(most), per_block_(ceil_div(block, most)) {}

  int64_t count() const { return tokens_ / block_ * per_block_ + ceil_div(tokens_ % block_, most_); }
  int largest() const { return std::min({tokens_, block_, most_}); }

  // For the block after the last, this is count().
  int64_t first_of(int64_t block) const { return std::min(block * per_block_, count()); }

  Tile operator[](int64_t number) const {
    const int64_t block = number / per_block_, offset = number % per_block_ * most_, first = block * block_ + offset;
    return {block, first, static_cast<int>(std::min({most_, block_ - offset, tokens_ - first}))};
  }

 private:
  int64_t tokens_, block_, most_, per_block_;
};

// The lists of a whole call, in 32 bits. The entries in use have been checked.
inline BlockTables::Lists narrow_lists(const BlockTables& tables) {
  const auto [indices, counts] = tables.lists();
  return {indices.to(at::kInt), counts.to(at::kInt)};
}

// One run's tiles of keys and of means, and which of them each block of queries takes.
class KeyTiles {
 public:
  struct Row {
    int64_t sample, head, block;
  };

  KeyTiles(const Attention& call, const SampleRun& run, const BlockTables::Lists& lists)
      : keys(run.kv_len, call.block_kv, kTileKeys),
        means(call.means ? call.means.keys.size(2) : 0, kMaxSampleTokens, kTileKeys),
        call_(call),
        indices_(call.rows_of(run, lists.indices)),
        counts_(call.rows_of(run, lists.counts)),
        bias_(call.means ? with_contiguous_rows(call.means.bias) : at::Tensor()) {}

  int64_t count_blocks(Row row) const { return counts_.accessor<const int32_t, 3>()[row.sample][row.head][row.block]; }

  // Calls `take(tile number)`, in the list's order.
  template <typename Take>
  void select_keys(Row row, Take take) const {
    for_each_block(row, [&](int64_t block) {
      for (int64_t tile = keys.first_of(block), end = keys.first_of(block + 1); tile < end; ++tile) take(tile);
    });
  }

  // Calls `take(tile number, its part of bias)`. The bias hides the means of the blocks that the row has exactly.
  template <typename Take>
  void select_means(Row row, std::vector<float>& bias, Take take) const {
    const int64_t kv_head = row.head / (call_.q_heads / call_.kv_heads);
    const auto* given = static_cast<const float*>(rows_from(bias_, row.sample, kv_head, 0).data);
    const int64_t groups = bias_.size(2), per_block = ceil_div(call_.block_kv, call_.means.group);
    bias.assign(given, given + groups);
    for_each_block(row, [&](int64_t block) {
      std::fill_n(bias.begin() + block * per_block, std::min(per_block, groups - block * per_block), -INFINITY);
    });
    for (int64_t tile = 0; tile < means.count(); ++tile) {
      const std::span own(bias.data() + means[tile].first, means[tile].size);
      if (std::ranges::any_of(own, [](float x) { return x != -INFINITY; })) take(tile, own.data());
    }
  }

  const Tiling keys, means;

 private:
  template <typename Use>
  void for_each_block(Row row, Use use) const {
    const auto indices = indices_.accessor<const int32_t, 4>();
    for (int64_t entry = 0, count = count_blocks(row); entry < count; ++entry) {
      use(indices[row.sample][row.head][row.block][entry]);
    }
  }

  const Attention& call_;
  const at::Tensor indices_, counts_, bias_;
};

}  // namespace mindiesd::cpu
