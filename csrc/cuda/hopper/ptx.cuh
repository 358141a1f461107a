// Names for the PTX instructions that the kernel uses, apart from the matrix products.
#pragma once

#include <cuda.h>

#include <cstdint>

#define HOPPER_INLINE __device__ __forceinline__

namespace mindiesd::hopper {

constexpr unsigned kWholeWarp = 0xffffffff;

HOPPER_INLINE int lane() { return threadIdx.x % 32; }

HOPPER_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An mbarrier: a phase ends once the expected arrivals, and the expected bytes, have come.
struct Barrier {
  uint64_t state;

  HOPPER_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  HOPPER_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  HOPPER_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  HOPPER_INLINE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Orders this thread's use of shared memory before the copy engine's.
HOPPER_INLINE void fence_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies one box of a tensor map. Tokens past the end arrive as zeros.
HOPPER_INLINE void copy_box(void* target, const CUtensorMap& map, Barrier& done, int channel, int token, int head,
                            int sample) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(shared_address(target)), "l"(&map), "r"(shared_address(&done)), "r"(channel), "r"(token), "r"(head),
        "r"(sample)
      : "memory");
}

// A 16x16 operand of a matrix product. Each lane gives the address of one 16-byte row piece.
HOPPER_INLINE void load_fragment(uint32_t* fragment, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(address)
               : "memory");
}

template <int kThreads>
HOPPER_INLINE void named_barrier_wait(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads));
}

template <int kThreads>
HOPPER_INLINE void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads));
}

template <int kRegisters>
HOPPER_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
HOPPER_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

HOPPER_INLINE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace mindiesd::hopper
