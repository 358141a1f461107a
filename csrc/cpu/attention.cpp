// Block-sparse attention on the CPU: spreads packing and query tiles over ATen's threads.
#include <ATen/Parallel.h>

#include <algorithm>

#include "cpu/isa.h"
#include "cpu/operands.h"
#include "cpu/pages.h"
#include "cpu/tasks.h"
#include "cpu/tiles.h"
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
        selection_(call, run, tables),
        queries_(run.q_len, call.block_q, kTileQueries),
        means_(call.means) {
    for (at::Tensor* part : {&means_.keys, &means_.values, &means_.slope}) {
      if (part->defined()) *part = with_contiguous_rows(*part);
    }
    for (const Tiling& tiling : {selection_.keys, selection_.means}) {
      for (int64_t tile = 0; tile < tiling.count(); ++tile) {
        packed_tiles_.push_back({tiling[tile].first, tiling[tile].size, head_bytes_});
        head_bytes_ += kernel_.packed_bytes(tiling[tile].size, call.head_dim);
      }
    }
    slope_offset_ = head_bytes_;
    if (means_.slope.defined()) head_bytes_ += kernel_.packed_bytes(call.head_dim, call.head_dim);
  }

  void compute() const {
    const int64_t threads = at::get_num_threads(), heads = run_.samples * call_.kv_heads;
    const int64_t tiles_per_head = group_size() * queries_.count();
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
    KeyTiles::Row row;
    int64_t first_query;
    int queries;
    int64_t blocks_selected, packed_head;
  };

  int64_t group_size() const { return call_.q_heads / call_.kv_heads; }

  // KV heads are numbered through the run, sample after sample.
  void pack_heads(int64_t first, int64_t count, uint8_t* packed) const {
    const int64_t tiles = packed_tiles_.size();
    at::parallel_for(0, count * tiles, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t sample = (first + i / tiles) / call_.kv_heads, head = (first + i / tiles) % call_.kv_heads;
        const PackedTile& tile = packed_tiles_[i % tiles];
        const bool of_means = i % tiles >= selection_.keys.count();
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
    std::vector<Task> tasks;
    for (int64_t i = first * group_size(); i < (first + count) * group_size(); ++i) {
      const int64_t sample = i / call_.q_heads, head = i % call_.q_heads;
      for (int64_t number = 0; number < queries_.count(); ++number) {
        const auto [block, first_query, queries] = queries_[number];
        const KeyTiles::Row row{sample, head, block};
        tasks.push_back({row, first_query, queries, selection_.count_blocks(row), i / group_size() - first});
      }
    }
    std::ranges::stable_sort(tasks, std::greater{}, &Task::blocks_selected);
    return tasks;
  }

  void attend(const std::vector<Task>& tasks, const uint8_t* packed, uint8_t* scratch) const {
    const auto attend_one = [&](int64_t worker, int64_t number) {
      const Task& task = tasks[number];
      const uint8_t* head = packed + task.packed_head * head_bytes_;
      QueryTile queries = query_tile(task);
      std::vector<KeyTile> selected;
      std::vector<float> bias;
      const auto take = [&](int64_t tile, const float* own_bias = nullptr) {
        selected.push_back({head + packed_tiles_[tile].offset, packed_tiles_[tile].keys, own_bias});
      };
      if (means_) {
        selection_.select_means(task.row, bias, [&](int64_t tile, const float* own_bias) {
          take(selection_.keys.count() + tile, own_bias);
        });
      }
      if (means_.slope.defined()) {
        queries.slope = head + slope_offset_;
        queries.sloped_tiles = selected.size();
      }
      selection_.select_keys(task.row, take);
      kernel_.attend(queries, selected.data(), selected.size(),
                     scratch + worker * kernel_.scratch_bytes(call_.head_dim), aten_matrix_unit);
    };
    share_out(tasks.size(), attend_one, [&] { release_matrix_unit(kernels_); });
  }

  QueryTile query_tile(const Task& task) const {
    const Rows lse = rows_from(lse_, task.row.sample, task.row.head, task.first_query);
    return {rows_from(query_, task.row.sample, task.row.head, task.first_query),
            rows_from(out_, task.row.sample, task.row.head, task.first_query),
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
  const at::Tensor query_, key_, value_, out_, lse_;
  const KeyTiles selection_;
  const Tiling queries_;
  Means means_;
  std::vector<PackedTile> packed_tiles_;  // block after block, and then those of the means
  int64_t head_bytes_ = 0, slope_offset_ = 0;
};

AttentionResult attend(const Attention& call, const BlockTables& tables) {
  const BlockTables::Lists lists = narrow_lists(tables);
  const AttentionResult result = allocate_result(call);
  ask_for_huge_pages(result.out);
  for (const SampleRun& run : call.runs) {
    if (run.q_len > 0 && call.q_heads > 0) RunAttention(call, run, lists, result).compute();
  }
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CPU, m) { AttentionOperators<attend>::bind_mindie(m); }
TORCH_LIBRARY_IMPL(mindiesd, CPU, m) { AttentionOperators<attend>::bind_mindiesd(m); }
TORCH_LIBRARY_IMPL(mindiesd_internal, CPU, m) { AttentionOperators<attend>::bind_internal(m); }

}  // namespace mindiesd::cpu
