// The rings of shared-memory tiles through which the producer warp feeds the consumers.
#pragma once

#include "cuda/hopper/schedule.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace mindiesd::hopper {

constexpr int kWarpgroup = 128, kConsumers = 2, kConsumerWarps = kConsumers * kWarpgroup / 32;
constexpr int kStages = 3;  // all that fits shared memory; two are 10% slower

template <int kDim>
struct alignas(1024) Tile {  // the swizzle repeats every 1024 bytes
  char slabs[kDim / kSlabChannels][kSlabBytes];
};

template <int kSlots>
struct Ring {
  Barrier filled[kSlots], emptied[kSlots];

  // One side's place in the ring.
  struct Cursor {
    int slot = 0;
    uint32_t lap = 0;

    HOPPER_INLINE void advance() {
      if (++slot == kSlots) {
        slot = 0;
        lap ^= 1;
      }
    }
  };

  HOPPER_INLINE void init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(1);
      emptied[slot].init(kConsumerWarps);
    }
  }

  // On the first lap this returns at once.
  HOPPER_INLINE void wait_until_empty(const Cursor& at) { emptied[at.slot].wait(at.lap ^ 1); }
  HOPPER_INLINE void wait_until_filled(const Cursor& at) { filled[at.slot].wait(at.lap); }

  // Every consumer warp calls this once it has finished reading.
  HOPPER_INLINE void release(Cursor& at) {
    if (lane() == 0) emptied[at.slot].arrive();
    at.advance();
  }
};

template <int kDim>
struct SharedStorage {
  Tile<kDim> query, keys[kStages], values[kStages];
  Ring<1> job_ring;  // guards `job` and `query`
  Ring<kStages> key_ring, value_ring;
  Job job;
};

struct TensorMaps {
  CUtensorMap query, key, value;
};

}  // namespace mindiesd::hopper
