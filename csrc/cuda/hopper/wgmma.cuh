// Asynchronous warpgroup products: 64 rows held in registers times a tile in shared memory.
//
// Element i of a thread's accumulator lies in row lane / 4 + 8 * (i / 2 % 2) of its warp's 16, and in column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2. Packed in pairs, that is also the layout of the next product's left operand.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/hopper/launch.h"
#include "cuda/hopper/ptx.cuh"

namespace mindiesd::hopper {

// A tile is one or two slabs of [kTile tokens][64 channels], each with the 128-byte swizzle.
constexpr int kSlabChannels = 64, kSlabRowBytes = 128, kSlabBytes = kTile * kSlabRowBytes;

HOPPER_INLINE int row_of(int element) { return element / 2 % 2; }
HOPPER_INLINE int column_of(int element) { return element / 4 * 8 + lane() % 4 * 2 + element % 2; }

template <typename T>
HOPPER_INLINE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Offsets are in units of 16 bytes: to the next slab, and to the next 8 tokens.
HOPPER_INLINE uint64_t tile_descriptor(const void* tile) {
  constexpr uint64_t kNextSlab = kSlabBytes / 16, kNextRows = 8 * kSlabRowBytes / 16, kSwizzle128 = 1;
  return (shared_address(tile) & 0x3ffff) / 16 | kNextSlab << 16 | kNextRows << 32 | kSwizzle128 << 62;
}

// Stops the compiler from moving uses of these registers across the start or the end of a product.
template <int N>
HOPPER_INLINE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
HOPPER_INLINE void pin(uint32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

HOPPER_INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HOPPER_INLINE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
HOPPER_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// clang-format off
#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}), "n"(int{kTransposed})
#define FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PRODUCT(type)                                                                           \
  if constexpr (N == 32) {                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FIRST_32 "}," \
                 "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;" : SUMS_32(0) : INPUTS);           \
  } else {                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FIRST_32 ", " NEXT_32 "}," \
                 "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;" : SUMS_32(0), SUMS_32(32) : INPUTS);            \
  }
// clang-format on

// d (+)= a * b over 16 steps of depth. The depth runs along the tile's channels, or its tokens if kTransposed.
template <typename T, bool kAccumulate, bool kTransposed, int N>
HOPPER_INLINE void product_step(float (&d)[N], const uint32_t* a, uint64_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    PRODUCT("f16")
  } else {
    PRODUCT("bf16")
  }
}

#undef SUMS_8
#undef SUMS_32
#undef INPUTS
#undef FIRST_32
#undef NEXT_32
#undef PRODUCT

// Starts scores = queries * keysᵀ.
template <typename T, int N>
HOPPER_INLINE void start_scores(float (&scores)[kTile / 2], uint32_t (&queries)[N], const void* keys) {
  const uint64_t tile = tile_descriptor(keys);
  pin(scores);
  begin_product();
  product_step<T, false, false>(scores, queries, tile);
#pragma unroll
  for (int step = 1; step < N / 4; ++step) {
    product_step<T, true, false>(scores, queries + 4 * step, tile + (step / 4 * kSlabBytes + step % 4 * 32) / 16);
  }
  commit_product();
}

// Starts out += weights * values.
template <typename T, int N>
HOPPER_INLINE void start_mixing(float (&out)[N], uint32_t (&weights)[kTile / 4], const void* values) {
  const uint64_t tile = tile_descriptor(values);
  pin(out);
  pin(weights);
  begin_product();
#pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    product_step<T, true, true>(out, weights + 4 * step, tile + step * kSlabRowBytes);
  }
  commit_product();
}

}  // namespace mindiesd::hopper
