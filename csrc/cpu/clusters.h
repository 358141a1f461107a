// The checks that the steps of clustered attention share.
#pragma once

#include "cpu/kernels/kernels.h"
#include "ops/attention.h"

namespace mindiesd::cpu {

inline void check_clustered(const at::Tensor& x, int64_t block, int64_t group) {
  check_activation(x, "the tokens");
  CHECK_ARGUMENT(x.dim() == 4, "the tokens must have 4 dimensions, got shape ", x.sizes());
  check_between(x.size(3), "the head size", 1, kMaxHeadDim);
  check_between(x.size(2), "the number of tokens", 0, kMaxSampleTokens);
  check_between(block, "block", 1, kMaxSampleTokens);
  check_between(group, "group", 1, kMaxGroup);
}

}  // namespace mindiesd::cpu
