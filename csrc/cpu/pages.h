// Faulting a fresh tensor in 4 KiB at a time can take longer than computing it.
#pragma once

#include <ATen/core/Tensor.h>
#include <sys/mman.h>

namespace mindiesd::cpu {

inline void ask_for_huge_pages(const at::Tensor& fresh) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto begin = reinterpret_cast<uintptr_t>(fresh.storage().data()), end = begin + fresh.storage().nbytes();
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage, last = end & -kHugePage;
  if (first + kHugePage < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

}  // namespace mindiesd::cpu
