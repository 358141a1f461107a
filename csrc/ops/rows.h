// The one computation behind all the fused layers. A device that can run a RowProgram has every one of them.
#pragma once

#include <array>
#include <functional>

#include "ops/check.h"

namespace mindiesd {

// What a program amounts to, for devices that have one kernel per layer. kCombined has no such kernel.
enum class Layer { kCopy, kRope, kAdaLayerNorm, kLayerNorm, kRmsNorm, kMulAdd, kFastGelu, kCombined };
enum class Norm { kNone, kLayer, kRms };
enum class Rotation { kNone, kHalf, kInterleave };

// Along the last axis, in float32, skipping the stages whose tensors are undefined:
//
//   y = norm(x) * weight + bias
//   y = y * (1 + scale) + shift
//   y = y * cos + rotated(y) * sin
//   out = fast_gelu(y)
//
// Inputs broadcast to out's shape. `mean` and `rstd` have that shape with a last axis of 1.
struct RowProgram {
  Layer layer = Layer::kCombined;
  at::Tensor x{}, out{};
  Norm norm = Norm::kNone;
  double epsilon = 0;
  at::Tensor weight{}, bias{}, scale{}, shift{};
  Rotation rotation = Rotation::kNone;
  at::Tensor cos{}, sin{};
  bool fast_gelu = false;
  at::Tensor mean{}, rstd{};
  int32_t impl_mode = 0;  // a precision hint for CANN's layer norm

  static constexpr size_t kInputs = 7, kOperands = 10;
  std::array<at::Tensor*, kOperands> operands() {
    return {&x, &weight, &bias, &scale, &shift, &cos, &sin, &out, &mean, &rstd};
  }
};

using RunRows = void (*)(const RowProgram&);

// For devices and shapes that have no fused kernel.
void run_with_aten(const RowProgram& program);

// Rows as a kernel addresses them: up to three leading axes, with strides in elements. Every defined operand has a
// contiguous last axis, and is float32 or `narrow_type`.
struct RowGrid {
  RowProgram program;
  at::ScalarType narrow_type;
  std::array<int64_t, 3> sizes;
  std::array<std::array<int64_t, 3>, RowProgram::kOperands> strides;
  std::array<int64_t, RowProgram::kOperands> offsets;
};

// Merges the axes that can be merged, and calls `kernel` once, or once per index of those that remain beyond three.
void for_each_grid(const RowProgram& program, const std::function<void(RowGrid&)>& kernel);

}  // namespace mindiesd
