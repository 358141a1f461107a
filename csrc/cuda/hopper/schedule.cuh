// Two small kernels that run first: they measure each query tile's work, and put the long ones at the front.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/hopper/launch.h"
#include "cuda/hopper/ptx.cuh"

namespace mindiesd::hopper {

struct alignas(16) Job {
  int head_of_run;  // sample * heads + head
  int q_tile;
  int key_tiles;     // negative ends the kernel
  int ragged_tiles;  // how many of them are the sample's short last tile; they are loaded first
};

struct Schedule {
  Job *measured, *ordered;
  int* next;
  int jobs;
};

__host__ HOPPER_INLINE int tiles_in(int tokens) { return (tokens + kTile - 1) / kTile; }

// One row of the selection tables, made safe: counts are clamped, and a block out of range has no tiles.
class TableRow {
 public:
  HOPPER_INLINE TableRow(const Problem& problem, const Job& job) {
    const int64_t count = read(problem.counts, offset_of(problem, problem.counts, job));
    has_bad_count_ = count < 0 || count > problem.width;
    entries_ = count < 0 ? 0 : count > problem.width ? problem.width : count;
    offset_ = offset_of(problem, problem.indices, job);
  }

  HOPPER_INLINE int entries() const { return entries_; }
  HOPPER_INLINE bool has_bad_count() const { return has_bad_count_; }

  // The key tiles [x, y) that an entry names.
  HOPPER_INLINE int2 tiles(const Problem& problem, int entry) const {
    if (entry >= entries_) return {0, 0};
    const int64_t block = read(problem.indices, offset_ + entry * problem.indices.view.strides[3]);
    const int total = tiles_in(problem.kv_len);
    if (block < 0 || block >= total || block * problem.tiles_per_kv_block >= total) return {0, 0};
    const int first = block * problem.tiles_per_kv_block;
    return {first, min(first + problem.tiles_per_kv_block, total)};
  }

 private:
  static HOPPER_INLINE int64_t offset_of(const Problem& problem, const Table& table, const Job& job) {
    return job.head_of_run / problem.heads * table.view.strides[0] +
           job.head_of_run % problem.heads * table.view.strides[1] +
           job.q_tile / problem.tiles_per_q_block * table.view.strides[2];
  }

  static HOPPER_INLINE int64_t read(const Table& table, int64_t offset) {
    return table.is_int64 ? static_cast<const int64_t*>(table.view.data)[offset]
                          : static_cast<const int32_t*>(table.view.data)[offset];
  }

  int64_t offset_;
  int entries_;
  bool has_bad_count_;
};

constexpr int kMeasureWarps = 8, kOrderThreads = 1024;

// One warp per job.
__global__ void measure_jobs(const __grid_constant__ Problem problem, Schedule schedule) {
  const int index = blockIdx.x * kMeasureWarps + threadIdx.x / 32, q_tiles = tiles_in(problem.q_len);
  if (index >= schedule.jobs) return;
  Job job{index / q_tiles, index % q_tiles, 0, 0};
  const TableRow row(problem, job);
  for (int entry = lane(); entry < row.entries(); entry += 32) {
    const int2 tiles = row.tiles(problem, entry);
    job.key_tiles += tiles.y - tiles.x;
    job.ragged_tiles += tiles.y * kTile > problem.kv_len;
  }
  job.key_tiles = __reduce_add_sync(kWholeWarp, job.key_tiles);
  job.ragged_tiles = __reduce_add_sync(kWholeWarp, job.ragged_tiles);
  if (lane() == 0) schedule.measured[index] = job;
}

// Jobs well above the mean go first, so that none is left running alone at the end. Otherwise the order stays head by
// head, which keeps one head's keys and values in L2.
__global__ __launch_bounds__(kOrderThreads) void order_jobs(Schedule schedule) {
  using Reduce = cub::BlockReduce<float, kOrderThreads>;
  using Scan = cub::BlockScan<int, kOrderThreads>;
  __shared__ Reduce::TempStorage reduce_storage;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ float threshold;
  const int share = (schedule.jobs + kOrderThreads - 1) / kOrderThreads;
  const int begin = min(static_cast<int>(threadIdx.x) * share, schedule.jobs), end = min(begin + share, schedule.jobs);

  float tiles = 0;
  for (int i = begin; i < end; ++i) tiles += schedule.measured[i].key_tiles;
  tiles = Reduce(reduce_storage).Sum(tiles);
  if (threadIdx.x == 0) {
    threshold = 1.5f * tiles / schedule.jobs;
    *schedule.next = 0;
  }
  __syncthreads();

  int long_jobs = 0, long_before, long_total;
  for (int i = begin; i < end; ++i) long_jobs += schedule.measured[i].key_tiles > threshold;
  Scan(scan_storage).ExclusiveSum(long_jobs, long_before, long_total);
  for (int i = begin; i < end; ++i) {
    const Job job = schedule.measured[i];
    schedule.ordered[job.key_tiles > threshold ? long_before++ : long_total + i - long_before] = job;
  }
}

}  // namespace mindiesd::hopper
