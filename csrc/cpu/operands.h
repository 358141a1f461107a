// Hands ATen's tensors to the attention kernel, which knows nothing of them.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/empty.h>

#include "cpu/kernels/kernels.h"
#include "cpu/pages.h"

namespace mindiesd::cpu {

inline void aten_matrix_unit(int m, int n, int k, bool accumulate, const void* a, const void* b, float* c) {
  at::native::cpublas::brgemm(m, n, k, k, n, n, accumulate, static_cast<const at::BFloat16*>(a),
                              static_cast<const at::BFloat16*>(b), c, /*is_vnni=*/true);
}

// Each thread that has used it calls this.
inline void release_matrix_unit(const Kernels& kernels) {
  if (kernels.needs_matrix_unit) at::native::cpublas::brgemm_release();
}

inline int kernel_index(at::ScalarType type) {
  return static_cast<int>(type == at::kFloat  ? Dtype::kFloat32
                          : type == at::kHalf ? Dtype::kFloat16
                                              : Dtype::kBFloat16);
}

inline at::Tensor with_contiguous_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

inline at::Tensor byte_buffer(int64_t bytes) {
  const at::Tensor buffer = at::empty({bytes}, at::kByte);  // ATen aligns to 64 bytes
  ask_for_huge_pages(buffer);
  return buffer;
}

// Of a [samples, heads, tokens, ...] view.
inline Rows rows_from(const at::Tensor& view, int64_t sample, int64_t head, int64_t token) {
  const int64_t offset = sample * view.stride(0) + head * view.stride(1) + token * view.stride(2);
  // Reading through const_data_ptr leaves copy-on-write inputs shared.
  char* base = static_cast<char*>(const_cast<void*>(view.const_data_ptr()));
  return {base + offset * view.element_size(), view.stride(2)};
}

}  // namespace mindiesd::cpu
