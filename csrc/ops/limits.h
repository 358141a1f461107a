// The size limit of the operators' tensors.
#pragma once

#include "ops/check.h"

namespace mindiesd {

// Eight times the widest activation of Wan at 720p, with guidance. mindiesd/layers/_checks.py repeats it.
constexpr int64_t kMaxTensorElements = int64_t{1} << 34;

// An expanded view costs its caller nothing, so its shape may be absurd. Symbolic sizes pass, because a guard on them
// would make torch.export refuse an unbounded axis.
inline void check_elements(c10::SymIntArrayRef shape, const char* name) {
  double elements = 1;  // cannot overflow
  for (const c10::SymInt& size : shape) elements *= size.maybe_as_int().value_or(1);
  CHECK_ARGUMENT(elements < kMaxTensorElements, name, " must have fewer than 2^34 elements, got shape ", shape);
}

}  // namespace mindiesd
