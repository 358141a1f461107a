// Block-sparse attention on the CPU: spreads packing and query tiles over ATen's threads.
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/tasks.h"
#include "ops/attention_operators.h"

namespace mindiesd::cpu {
namespace {

static_assert(kMaxHeadDim == mindiesd::kMaxHeadDim);

// Heads are packed a few at a time, which bounds the memory and keeps it in cache. A wave holds at least this many
// query tiles per thread, so that waiting for its last one costs little.
constexpr int64_t kTilesPerThread = 16;

// Attention for one run of samples. Every tensor is a [samples, heads, tokens or blocks, ...] view.
class RunAttention {
 public:
  RunAttention(const Attention& call, const SampleRun& run, const BlockTables::Lists& tables,
               const AttentionResult& result)
      : call_(call),
        run_(run),
        kernels_(*current_instruction_set().kernels),
        kernel_(kernels_.attention[kernel_index(call.query.scalar_type())]),
        query_(with_contiguous_rows(call.queries_of(run, call.query))),
        key_(with_contiguous_rows(call.keys_of(run, call.key))),
        value_(with_contiguous_rows(call.keys_of(run, call.value))),
        out_(call.queries_of(run, result.out)),
        lse_(call.queries_of(run, result.lse)),
        indices_(call.rows_of(run, tables.indices)),
        counts_(call.rows_of(run, tables.counts)) {
    for (int64_t block = 0; block < run.kv_blocks; ++block) {
      first_tile_of_block_.push_back(key_tiles_.size());
      add_tiles(block * call.block_kv, std::min(run.kv_len, (block + 1) * call.block_kv));
    }
    first_tile_of_block_.push_back(key_tiles_.size());
    if (call.means) {
      means_ = call.means;
      for (at::Tensor* part : {&means_.keys, &means_.values, &means_.bias, &means_.slope}) {
        if (part->defined()) *part = with_contiguous_rows(*part);
      }
      add_tiles(0, means_.keys.size(2));
      slope_offset_ = head_bytes_;
      if (means_.slope.defined()) head_bytes_ += kernel_.packed_bytes(call.head_dim, call.head_dim);
    }
  }

  void compute() const {
    const int64_t threads = at::get_num_threads(), heads = run_.samples * call_.kv_heads;
    const int64_t tiles_per_head = group_size() * ceil_div(run_.q_len, std::min<int64_t>(call_.block_q, kTileQueries));
    const int64_t wave = std::min(heads, ceil_div(threads * kTilesPerThread, tiles_per_head));
    const at::Tensor packed = byte_buffer(wave * head_bytes_);
    const at::Tensor scratch = byte_buffer(threads * kernel_.scratch_bytes(call_.head_dim));
    for (int64_t first = 0; first < heads; first += wave) {
      const int64_t count = std::min(wave, heads - first);
      pack_heads(first, count, packed.data_ptr<uint8_t>());
      attend(longest_first(first, count), packed.data_ptr<uint8_t>(), scratch.data_ptr<uint8_t>());
    }
  }

 private:
  struct PackedTile {
    int64_t first_key;
    int keys;
    int64_t offset;  // within a packed head
  };

  struct Task {
    int64_t sample, head, block, first_query;
    int queries;
    int64_t blocks_selected, packed_head;
  };

  int64_t group_size() const { return call_.q_heads / call_.kv_heads; }

  void add_tiles(int64_t first, int64_t end) {
    for (; first < end; first += kTileKeys) {
      const int keys = std::min<int64_t>(kTileKeys, end - first);
      key_tiles_.push_back({first, keys, head_bytes_});
      head_bytes_ += kernel_.packed_bytes(keys, call_.head_dim);
    }
  }

  // KV heads are numbered through the run, sample after sample.
  void pack_heads(int64_t first, int64_t count, uint8_t* packed) const {
    const int64_t tiles = key_tiles_.size();
    at::parallel_for(0, count * tiles, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t sample = (first + i / tiles) / call_.kv_heads, head = (first + i / tiles) % call_.kv_heads;
        const PackedTile& tile = key_tiles_[i % tiles];
        const bool of_means = static_cast<size_t>(i % tiles) >= first_tile_of_block_.back();
        kernel_.pack(rows_from(of_means ? means_.keys : key_, sample, head, tile.first_key),
                     rows_from(of_means ? means_.values : value_, sample, head, tile.first_key), tile.keys,
                     call_.head_dim, packed + i / tiles * head_bytes_ + tile.offset);
        if (means_.slope.defined() && i % tiles == 0) {
          kernel_.pack_slope(rows_from(means_.slope, sample, head, 0), call_.head_dim,
                             packed + i / tiles * head_bytes_ + slope_offset_);
        }
      }
    });
  }

  std::vector<Task> longest_first(int64_t first, int64_t count) const {
    const auto counts = counts_.accessor<const int32_t, 3>();
    std::vector<Task> tasks;
    for (int64_t i = first * group_size(); i < (first + count) * group_size(); ++i) {
      const int64_t sample = i / call_.q_heads, head = i % call_.q_heads;
      for (int64_t block = 0; block < run_.q_blocks; ++block) {
        const int64_t end = std::min(run_.q_len, (block + 1) * call_.block_q);
        for (int64_t query = block * call_.block_q; query < end; query += kTileQueries) {
          tasks.push_back({sample, head, block, query, static_cast<int>(std::min<int64_t>(kTileQueries, end - query)),
                           counts[sample][head][block], i / group_size() - first});
        }
      }
    }
    std::ranges::stable_sort(tasks, std::greater{}, &Task::blocks_selected);
    return tasks;
  }

  void attend(const std::vector<Task>& tasks, const uint8_t* packed, uint8_t* scratch) const {
    const auto indices = indices_.accessor<const int32_t, 4>();
    const auto attend_one = [&](int64_t worker, int64_t number) {
      const Task& task = tasks[number];
      const uint8_t* head = packed + task.packed_head * head_bytes_;
      QueryTile queries = query_tile(task);
      std::vector<KeyTile> selected;
      std::vector<float> bias;
      if (means_) select_means(task, head, bias, selected);
      if (means_.slope.defined()) {
        queries.slope = head + slope_offset_;
        queries.sloped_tiles = selected.size();
      }
      for (int64_t entry = 0; entry < task.blocks_selected; ++entry) {
        for (const PackedTile& tile : tiles_of(indices[task.sample][task.head][task.block][entry])) {
          selected.push_back({head + tile.offset, tile.keys});
        }
      }
      kernel_.attend(queries, selected.data(), selected.size(),
                     scratch + worker * kernel_.scratch_bytes(call_.head_dim), aten_matrix_unit);
    };
    share_out(tasks.size(), attend_one, [&] {
      if (kernels_.needs_matrix_unit) at::native::cpublas::brgemm_release();
    });
  }

  // The means of the blocks that the task attends to exactly are hidden by their bias.
  void select_means(const Task& task, const uint8_t* head, std::vector<float>& bias,
                    std::vector<KeyTile>& selected) const {
    const auto* given =
        static_cast<const float*>(rows_from(means_.bias, task.sample, task.head / group_size(), 0).data);
    const int64_t groups = means_.bias.size(2), per_block = ceil_div(call_.block_kv, means_.group);
    bias.assign(given, given + groups);
    const auto indices = indices_.accessor<const int32_t, 4>();
    for (int64_t entry = 0; entry < task.blocks_selected; ++entry) {
      const int64_t first = indices[task.sample][task.head][task.block][entry] * per_block;
      std::fill_n(bias.begin() + first, std::min(per_block, groups - first), -INFINITY);
    }
    for (const PackedTile& tile : std::span(key_tiles_).subspan(first_tile_of_block_.back())) {
      const float* own = bias.data() + tile.first_key;
      if (std::count(own, own + tile.keys, -INFINITY) < tile.keys)
        selected.push_back({head + tile.offset, tile.keys, own});
    }
  }

  std::span<const PackedTile> tiles_of(int64_t block) const {
    return {key_tiles_.data() + first_tile_of_block_[block], key_tiles_.data() + first_tile_of_block_[block + 1]};
  }

  QueryTile query_tile(const Task& task) const {
    const Rows lse = rows_from(lse_, task.sample, task.head, task.first_query);
    return {rows_from(query_, task.sample, task.head, task.first_query),
            rows_from(out_, task.sample, task.head, task.first_query),
            static_cast<float*>(lse.data),
            lse.stride,
            task.queries,
            static_cast<int>(call_.head_dim),
            static_cast<float>(call_.scale)};
  }

  const Attention& call_;
  const SampleRun& run_;
  const Kernels& kernels_;
  const AttentionKernel& kernel_;
  const at::Tensor query_, key_, value_, out_, lse_, indices_, counts_;
  Means means_;
  std::vector<PackedTile> key_tiles_;  // block after block, and then those of the means
  std::vector<size_t> first_tile_of_block_;
  int64_t head_bytes_ = 0, slope_offset_ = 0;
};

AttentionResult attend(const Attention& call, const BlockTables& tables) {
  const auto [indices, counts] = tables.lists();
  const BlockTables::Lists narrow{indices.to(at::kInt), counts.to(at::kInt)};  // the entries in use have been checked
  const AttentionResult result = allocate_result(call);
  for (const SampleRun& run : call.runs) {
    if (run.q_len > 0 && call.q_heads > 0) RunAttention(call, run, narrow, result).compute();
  }
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CPU, m) { AttentionOperators<attend>::bind_mindie(m); }
TORCH_LIBRARY_IMPL(mindiesd, CPU, m) { AttentionOperators<attend>::bind_mindiesd(m); }
TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) { AttentionOperators<attend>::bind_internal(m); }

}  // namespace mindiesd::cpu
