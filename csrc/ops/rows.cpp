#include "ops/rows.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include <algorithm>

namespace mindiesd {
namespace {

at::Tensor rotated(const at::Tensor& y, Rotation rotation) {
  if (rotation == Rotation::kHalf) {
    const auto halves = y.chunk(2, -1);
    return at::cat({halves[1].neg(), halves[0]}, -1);
  }
  const auto pairs = y.unflatten(-1, {-1, 2}).unbind(-1);
  return at::stack({pairs[1].neg(), pairs[0]}, -1).flatten(-2);
}

struct Axis {
  int64_t size;
  std::array<int64_t, RowProgram::kOperands> strides;
};

// Casts and copies only the inputs that a kernel cannot read as they are.
at::ScalarType make_readable(RowProgram& program) {
  const int64_t width = program.out.size(-1);
  at::ScalarType narrow = program.out.scalar_type();
  for (size_t i = 0; i < RowProgram::kInputs; ++i) {
    at::Tensor& input = *program.operands()[i];
    if (!input.defined()) continue;
    const at::ScalarType type = input.scalar_type();
    if (narrow == at::kFloat && (type == at::kHalf || type == at::kBFloat16)) narrow = type;
    if (type != narrow && type != at::kFloat) input = input.to(at::kFloat);
    if (input.dim() == 0) input = input.unsqueeze(0);
    if (input.size(-1) != width || (width > 1 && input.stride(-1) != 1)) {
      auto shape = input.sizes().vec();
      shape.back() = width;
      input = input.expand(shape).contiguous();
    }
  }
  return narrow;
}

c10::SmallVector<Axis, 4> merged_axes(RowProgram& program) {
  c10::SmallVector<Axis, 4> axes;
  for (int64_t dim = -program.out.dim(); dim < -1; ++dim) {
    Axis axis{program.out.size(dim), {}};
    if (axis.size == 1) continue;
    bool continues_previous = !axes.empty();
    for (size_t i = 0; i < RowProgram::kOperands; ++i) {
      const at::Tensor& operand = *program.operands()[i];
      if (operand.defined() && operand.dim() >= -dim && operand.size(dim) > 1) axis.strides[i] = operand.stride(dim);
      continues_previous = continues_previous && axes.back().strides[i] == axis.strides[i] * axis.size;
    }
    if (continues_previous) axis.size *= axes.pop_back_val().size;
    axes.push_back(axis);
  }
  return axes;
}

void visit_grids(RowGrid& grid, c10::SmallVector<Axis, 4> axes, const std::function<void(RowGrid&)>& kernel) {
  if (axes.size() > 3) {
    const auto shortest = std::ranges::min_element(axes, {}, &Axis::size);
    const Axis outer = *shortest;
    axes.erase(shortest);
    const auto origin = grid.offsets;
    for (int64_t index = 0; index < outer.size; ++index) {
      for (size_t i = 0; i < RowProgram::kOperands; ++i) grid.offsets[i] = origin[i] + index * outer.strides[i];
      visit_grids(grid, axes, kernel);
    }
    return;
  }
  axes.insert(axes.begin(), 3 - axes.size(), Axis{1, {}});
  for (size_t dim = 0; dim < 3; ++dim) {
    grid.sizes[dim] = axes[dim].size;
    for (size_t i = 0; i < RowProgram::kOperands; ++i) grid.strides[i][dim] = axes[dim].strides[i];
  }
  kernel(grid);
}

}  // namespace

void run_with_aten(const RowProgram& program) {
  const auto wide = [](const at::Tensor& tensor) { return tensor.to(at::kFloat); };
  at::Tensor y = wide(program.x);
  if (program.norm == Norm::kLayer) {
    const at::Tensor mean = y.mean(-1, /*keepdim=*/true);
    if (program.mean.defined()) program.mean.copy_(mean);
    y = y.sub(mean);
    y = y.sub(y.mean(-1, /*keepdim=*/true));  // what rounding left of a large mean
  }
  if (program.norm != Norm::kNone) {
    const at::Tensor rstd = y.square().mean(-1, /*keepdim=*/true).add(program.epsilon).rsqrt();
    if (program.rstd.defined()) program.rstd.copy_(rstd);
    y = y.mul(rstd);
  }
  if (program.weight.defined() && program.bias.defined()) {
    y = wide(program.bias).addcmul(y, wide(program.weight));
  } else if (program.weight.defined()) {
    y = y.mul(wide(program.weight));
  } else if (program.bias.defined()) {
    y = y.add(wide(program.bias));
  }
  if (program.scale.defined()) y = wide(program.shift).addcmul(y, wide(program.scale).add(1));
  if (program.cos.defined()) y = y.mul(wide(program.cos)).addcmul(rotated(y, program.rotation), wide(program.sin));
  if (program.fast_gelu) y = y.mul(y.mul(1.702).sigmoid());
  program.out.copy_(y);
}

void for_each_grid(const RowProgram& program, const std::function<void(RowGrid&)>& kernel) {
  RowGrid grid{program, at::kFloat, {}, {}, {}};
  grid.narrow_type = make_readable(grid.program);
  visit_grids(grid, merged_axes(grid.program), kernel);
}

}  // namespace mindiesd
