// The persistent attention kernel, one thread block per multiprocessor, and its launcher.
#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/hopper/consumer.cuh"
#include "cuda/hopper/launch.h"
#include "cuda/hopper/producer.cuh"

namespace mindiesd::hopper {
namespace {

constexpr int kThreads = (1 + kConsumers) * kWarpgroup;

template <typename T, int kDim>
__global__ __launch_bounds__(kThreads, 1) void attention(const __grid_constant__ Problem problem,
                                                         const __grid_constant__ TensorMaps maps,
                                                         const __grid_constant__ Schedule schedule) {
  extern __shared__ __align__(1024) char storage[];
  auto& shared = *reinterpret_cast<SharedStorage<kDim>*>(storage);
  if (threadIdx.x == 0) {
    shared.job_ring.init();
    shared.key_ring.init();
    shared.value_ring.init();
    fence_copy_engine();
  }
  __syncthreads();
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) Producer<kDim>(problem, maps, shared).run(schedule);
  } else {
    grow_registers<232>();
    Consumer<T, kDim>(problem, shared, warp / 4 - 1).run();
  }
}

// The attention kernel skips what is out of range in a row of the tables. This runs after it, with one warp per job,
// and overwrites that row's results with NaN.
__global__ void spoil_bad_rows(const __grid_constant__ Problem problem, int jobs) {
  const int index = blockIdx.x * kMeasureWarps + threadIdx.x / 32, q_tiles = tiles_in(problem.q_len);
  if (index >= jobs) return;
  const Job job{index / q_tiles, index % q_tiles, 0, 0};
  const TableRow row(problem, job);
  bool is_bad = row.has_bad_count();
  for (int entry = lane(); entry < row.entries(); entry += 32) is_bad |= row.tiles(problem, entry).y == 0;
  if (!__any_sync(kWholeWarp, is_bad)) return;
  const int sample = job.head_of_run / problem.heads, head = job.head_of_run % problem.heads;
  for (int token = job.q_tile * kTile + lane(); token < min((job.q_tile + 1) * kTile, problem.q_len); token += 32) {
    const auto offset_in = [&](const View& view) {
      return sample * view.strides[0] + head * view.strides[1] + token * view.strides[2];
    };
    uint16_t* const out = static_cast<uint16_t*>(problem.out.data) + offset_in(problem.out);
    for (int channel = 0; channel < problem.head_dim; ++channel) out[channel] = 0x7fff;  // a NaN in both dtypes
    static_cast<float*>(problem.lse.data)[offset_in(problem.lse)] = __int_as_float(0x7fffffff);
  }
}

// Found through the runtime, so that nothing links to the driver.
decltype(&cuTensorMapEncodeTiled) find_map_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Each sample has its own token axis, so a ragged last tile reads zeros and never its neighbour.
bool encode_map(CUtensorMap& map, const Problem& problem, const View& view, int tokens, int heads) {
  static const auto encode = find_map_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(problem.head_dim), cuuint64_t(tokens), cuuint64_t(heads),
                              cuuint64_t(problem.samples)};
  cuuint64_t strides[3];
  // An axis of size 1 may come with any stride.
  for (int axis = 0; axis < 3; ++axis) strides[axis] = sizes[axis + 1] == 1 ? 16 : view.strides[2 - axis] * 2;
  const cuuint32_t box[] = {kSlabChannels, kTile, 1, 1}, steps[] = {1, 1, 1, 1};
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, view.data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

int count_jobs(const Problem& problem) { return problem.samples * problem.heads * tiles_in(problem.q_len); }

template <typename T, int kDim>
void launch_attention(const Problem& problem, const TensorMaps& maps, const Schedule& schedule, int blocks,
                      cudaStream_t stream) {
  constexpr int kBytes = sizeof(SharedStorage<kDim>);
  cudaFuncSetAttribute(attention<T, kDim>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  attention<T, kDim><<<blocks, kThreads, kBytes, stream>>>(problem, maps, schedule);
}

}  // namespace

int64_t workspace_bytes(const Problem& problem) { return (2 * int64_t{count_jobs(problem)} + 1) * sizeof(Job); }

const char* launch(const Problem& problem, void* workspace, int device, void* stream_handle) {
  int multiprocessors = 0;
  cudaSetDevice(device);  // a new thread has no context yet
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  if (const cudaError_t error = cudaGetLastError()) return cudaGetErrorString(error);
  TensorMaps maps;
  if (!encode_map(maps.query, problem, problem.query, problem.q_len, problem.heads) ||
      !encode_map(maps.key, problem, problem.key, problem.kv_len, problem.kv_heads) ||
      !encode_map(maps.value, problem, problem.value, problem.kv_len, problem.kv_heads)) {
    return "cuTensorMapEncodeTiled refused an input";
  }

  const int jobs = count_jobs(problem);
  Job* const slots = static_cast<Job*>(workspace);
  const Schedule schedule{slots, slots + jobs, reinterpret_cast<int*>(slots + 2 * jobs), jobs};
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  const int blocks_of_warps = (jobs + kMeasureWarps - 1) / kMeasureWarps;
  measure_jobs<<<blocks_of_warps, 32 * kMeasureWarps, 0, stream>>>(problem, schedule);
  order_jobs<<<1, kOrderThreads, 0, stream>>>(schedule);
  const bool wide = problem.head_dim == 128;
  const auto launch_variant = problem.is_bfloat16
                                  ? (wide ? launch_attention<__nv_bfloat16, 128> : launch_attention<__nv_bfloat16, 64>)
                                  : (wide ? launch_attention<__half, 128> : launch_attention<__half, 64>);
  launch_variant(problem, maps, schedule, std::min(jobs, multiprocessors), stream);
  if (problem.may_have_bad_rows) spoil_bad_rows<<<blocks_of_warps, 32 * kMeasureWarps, 0, stream>>>(problem, jobs);
  const cudaError_t error = cudaGetLastError();
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace mindiesd::hopper
