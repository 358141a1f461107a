// A warpgroup that computes 64 of a job's query rows.
#pragma once

#include "cuda/hopper/pipeline.cuh"
#include "cuda/hopper/softmax.cuh"

namespace mindiesd::hopper {

template <typename T, int kDim>
class Consumer {
 public:
  HOPPER_INLINE Consumer(const Problem& problem, SharedStorage<kDim>& shared, int index)
      : problem_(problem), shared_(shared), index_(index) {}

  HOPPER_INLINE void run() {
    if (index_ == 1) end_turn();
    for (Ring<1>::Cursor job_at;;) {
      shared_.job_ring.wait_until_filled(job_at);
      const Job job = shared_.job;
      if (job.key_tiles < 0) return;
      uint32_t queries[kDim / 4];
      if (job.key_tiles > 0) read_queries(queries);
      __syncwarp();
      shared_.job_ring.release(job_at);

      float out[kDim / 2] = {};
      Softmax softmax(problem_.scale);
      if (job.key_tiles > 0) attend(job, queries, softmax, out);
      write_results(job, softmax, out);
    }
  }

 private:
  // The two consumers take turns at the tensor cores, so that one's softmax runs under the other's products.
  HOPPER_INLINE void begin_turn() { named_barrier_wait<kConsumers * kWarpgroup>(1 + index_); }
  HOPPER_INLINE void end_turn() { named_barrier_arrive<kConsumers * kWarpgroup>(2 - index_); }

  HOPPER_INLINE int first_row_of_warp() const { return index_ * 64 + threadIdx.x % kWarpgroup / 32 * 16; }

  HOPPER_INLINE void read_queries(uint32_t (&queries)[kDim / 4]) {
    const int row = first_row_of_warp() + lane() % 16;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const int swizzled_piece = (step % 4 * 2 + lane() / 16) ^ (row % 8);
      load_fragment(queries + 4 * step,
                    shared_address(shared_.query.slabs[step / 4]) + row * kSlabRowBytes + swizzled_piece * 16);
    }
  }

  // Each step scores one tile and mixes the one before, so that both products are queued in one turn.
  HOPPER_INLINE void attend(const Job& job, uint32_t (&queries)[kDim / 4], Softmax& softmax, float (&out)[kDim / 2]) {
    Scores scores;
    uint32_t weights[kTile / 4];
    const auto score = [&] {
      shared_.key_ring.wait_until_filled(key_at_);
      start_scores<T>(scores, queries, &shared_.keys[key_at_.slot]);
    };
    const auto weigh = [&](int tile) {
      pin(scores);
      shared_.key_ring.release(key_at_);
      if (tile < job.ragged_tiles) mask_from(scores, problem_.kv_len % kTile);
      softmax.weigh(scores);
    };
    const auto pack_weights = [&] {
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) weights[i] = pack_pair<T>(scores[2 * i], scores[2 * i + 1]);
    };
    const auto mix = [&] {
      shared_.value_ring.wait_until_filled(value_at_);
      start_mixing<T>(out, weights, &shared_.values[value_at_.slot]);
    };
    const auto finish_mixing = [&] {
      wait_for_products<0>();
      pin(out);
      pin(weights);
      shared_.value_ring.release(value_at_);
    };

    score();
    wait_for_products<0>();
    weigh(0);
    pack_weights();
    for (int tile = 1; tile < job.key_tiles; ++tile) {
      begin_turn();
      score();
      mix();
      end_turn();
      wait_for_products<1>();
      weigh(tile);
      finish_mixing();
      pack_weights();
      softmax.rescale(out);
    }
    mix();
    finish_mixing();
  }

  HOPPER_INLINE void write_results(const Job& job, const Softmax& softmax, const float (&out)[kDim / 2]) {
    const int sample = job.head_of_run / problem_.heads, head = job.head_of_run % problem_.heads;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax.total(row), inverse = total == 0 ? 0 : 1 / total;
      const int token = job.q_tile * kTile + first_row_of_warp() + 8 * row + lane() / 4;
      if (token >= problem_.q_len) continue;
      const auto offset_in = [&](const View& view) {
        return sample * view.strides[0] + head * view.strides[1] + token * view.strides[2];
      };
      T* target = static_cast<T*>(problem_.out.data) + offset_in(problem_.out);
#pragma unroll
      for (int i = 2 * row; i < kDim / 2; i += 4) {
        *reinterpret_cast<uint32_t*>(target + column_of(i)) = pack_pair<T>(out[i] * inverse, out[i + 1] * inverse);
      }
      if (lane() % 4 == 0) {
        static_cast<float*>(problem_.lse.data)[offset_in(problem_.lse)] = softmax.log_sum_exp(row, total);
      }
    }
  }

  const Problem& problem_;
  SharedStorage<kDim>& shared_;
  const int index_;
  Ring<kStages>::Cursor key_at_, value_at_;
};

}  // namespace mindiesd::hopper
