// FP8 operands of block-sparse attention: their checks, and their way into a kernel that takes only wider floats.
#pragma once

#include "ops/attention.h"

namespace mindiesd {

constexpr at::ScalarType kFp8 = at::kFloat8_e4m3fn;

// Raises unless the operands are all FP8 with three scales of the right shape, or the call has neither.
void check_scales(const Attention& call);

// The same call with each operand times its scales, in bfloat16.
Attention dequantised(Attention call);

}  // namespace mindiesd
