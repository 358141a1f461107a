// The warp that takes jobs, walks the selection tables and starts the copies.
#pragma once

#include "cuda/hopper/pipeline.cuh"

namespace mindiesd::hopper {

template <int kDim>
class Producer {
 public:
  HOPPER_INLINE Producer(const Problem& problem, const TensorMaps& maps, SharedStorage<kDim>& shared)
      : problem_(problem), maps_(maps), shared_(shared) {}

  HOPPER_INLINE void run(const Schedule& schedule) {
    for (int index = blockIdx.x; index < schedule.jobs;) {
      const Job job = schedule.ordered[index];
      // Asked for now and read after the job, which hides the round trip.
      const int ticket = lane() == 0 ? atomicAdd(schedule.next, 1) : 0;
      announce(job);
      load_selected_tiles(job);
      index = gridDim.x + __shfl_sync(kWholeWarp, ticket, 0);
    }
    announce({0, 0, -1, 0});
  }

 private:
  static HOPPER_INLINE void copy_tile(Tile<kDim>& target, const CUtensorMap& map, Barrier& filled, int tile, int head,
                                      int sample) {
    filled.arrive_expecting(sizeof target);
#pragma unroll
    for (int slab = 0; slab < kDim / kSlabChannels; ++slab) {
      copy_box(target.slabs[slab], map, filled, slab * kSlabChannels, tile * kTile, head, sample);
    }
  }

  HOPPER_INLINE void announce(const Job& job) {
    sample_ = job.head_of_run / problem_.heads;
    const int head = job.head_of_run % problem_.heads;
    kv_head_ = head / (problem_.heads / problem_.kv_heads);
    if (lane() == 0) {
      shared_.job_ring.wait_until_empty(job_at_);
      shared_.job = job;
      if (job.key_tiles > 0) {
        copy_tile(shared_.query, maps_.query, shared_.job_ring.filled[0], job.q_tile, head, sample_);
      } else {
        shared_.job_ring.filled[0].arrive();
      }
    }
    job_at_.advance();
  }

  // Loads exactly the job's key_tiles, which the consumers count on, even if the tables change meanwhile.
  HOPPER_INLINE void load_selected_tiles(const Job& job) {
    for (int i = 0; i < job.ragged_tiles; ++i) load_tile(problem_.kv_len / kTile);
    int remaining = job.key_tiles - job.ragged_tiles;
    const TableRow row(problem_, job);
    for (int first = 0; first < row.entries(); first += 32) {
      const int2 mine = row.tiles(problem_, first + lane());
      for (int source = 0; source < min(32, row.entries() - first); ++source) {
        const int end = min(__shfl_sync(kWholeWarp, mine.y, source), problem_.kv_len / kTile);
        for (int tile = __shfl_sync(kWholeWarp, mine.x, source); tile < end && remaining > 0; ++tile, --remaining) {
          load_tile(tile);
        }
      }
    }
    for (; remaining > 0; --remaining) load_tile(0);
  }

  HOPPER_INLINE void load_tile(int tile) {
    if (lane() == 0) {
      const int slot = tile_at_.slot;
      shared_.key_ring.wait_until_empty(tile_at_);
      copy_tile(shared_.keys[slot], maps_.key, shared_.key_ring.filled[slot], tile, kv_head_, sample_);
      shared_.value_ring.wait_until_empty(tile_at_);
      copy_tile(shared_.values[slot], maps_.value, shared_.value_ring.filled[slot], tile, kv_head_, sample_);
    }
    tile_at_.advance();
  }

  const Problem& problem_;
  const TensorMaps& maps_;
  SharedStorage<kDim>& shared_;
  Ring<1>::Cursor job_at_;
  Ring<kStages>::Cursor tile_at_;
  int sample_, kv_head_;
};

}  // namespace mindiesd::hopper
