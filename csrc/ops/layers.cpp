#include "ops/layers.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/limits.h"

namespace mindiesd {
namespace {

at::Tensor fresh_like(const at::Tensor& x) { return at::empty(x.sizes(), x.options()); }

// The shape of x with the last `axes` axes set to 1.
at::Tensor fresh_statistic(const at::Tensor& x, int64_t axes) {
  c10::DimVector shape(x.sizes());
  std::fill(shape.end() - axes, shape.end(), 1);
  check_elements(c10::fromIntArrayRefKnownNonNegative(shape), "the mean");  // x may be empty and have many rows
  at::Tensor statistic = at::empty(shape, x.options());
  return x.numel() == 0 ? statistic.zero_() : statistic;
}

void check_rank(const at::Tensor& x, const char* name, int64_t least) {
  check_activation(x, name);
  check_elements(x.sym_sizes(), name);
  CHECK_ARGUMENT(x.dim() >= least, name, " must have at least ", least, " dimensions, got shape ", x.sizes());
}

at::Tensor checked_affine(const OptionalTensor& given, const char* name, at::IntArrayRef shape, const at::Tensor& x,
                          const char* x_name) {
  const at::Tensor tensor = or_undefined(given);
  if (!tensor.defined()) return tensor;
  check_parameter(tensor, name, x, x_name);
  CHECK_ARGUMENT(tensor.sizes() == shape, name, " must have shape ", shape, ", got ", tensor.sizes());
  return tensor.flatten();
}

bool broadcasts_over_rows(const at::Tensor& tensor, const at::Tensor& x) {
  return tensor.dim() == x.dim() && tensor.size(-1) == x.size(-1) && at::is_expandable_to(tensor.sizes(), x.sizes());
}

struct Rope : RowOperator {
  using RowOperator::RowOperator;

  at::Tensor operator()(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, int64_t mode) {
    enum { kHalfMode, kInterleaveMode, kQuarterMode, kInterleaveHalfMode };
    check_rank(x, "query", 1);
    check_parameter(cos, "key", x, "query");
    check_parameter(sin, "value", x, "query");
    check_between(mode, "mode", kHalfMode, kInterleaveHalfMode);
    const int64_t width = x.size(-1), multiple = mode == kQuarterMode ? 4 : 2;
    CHECK_ARGUMENT(width % multiple == 0, "query's last axis must be a multiple of ", multiple, " in mode ", mode,
                   ", got ", width);
    CHECK_ARGUMENT(broadcasts_over_rows(cos, x), "key (the cosines) must have the rank and full width of query, ",
                   x.sizes(), ", and broadcast to it, got ", cos.sizes());
    CHECK_ARGUMENT(sin.sizes() == cos.sizes(), "value (the sines) must have the cosines' shape, ", cos.sizes(),
                   ", got ", sin.sizes());
    const at::Tensor out = fresh_like(x);
    const Rotation rotation = mode == kInterleaveMode ? Rotation::kInterleave : Rotation::kHalf;
    RowProgram program{.layer = Layer::kRope, .x = x, .out = out, .rotation = rotation, .cos = cos, .sin = sin};
    if (mode == kInterleaveHalfMode) program.x = x.unflatten(-1, {width / 2, 2}).mT().flatten(-2);
    if (mode == kQuarterMode) {
      for (at::Tensor* operand : {&program.x, &program.out, &program.cos, &program.sin}) {
        *operand = operand->unflatten(-1, {2, width / 2});
      }
    }
    run(program);
    return out;
  }
};

at::Tensor checked_modulation(const at::Tensor& given, const char* name, const at::Tensor& x) {
  check_parameter(given, name, x, "x");
  const at::Tensor tensor = given.dim() == x.dim() - 1 ? given.unsqueeze(-2) : given;
  CHECK_ARGUMENT(broadcasts_over_rows(tensor, x), name, " must be [B, H], [B, 1, H] or [B, S, H] for x of shape ",
                 x.sizes(), " (B may be 1), got ", given.sizes());
  return tensor;
}

template <bool kWithStatistics>
struct AdaLayerNorm : RowOperator {
  using RowOperator::RowOperator;

  std::conditional_t<kWithStatistics, ThreeTensors, at::Tensor> operator()(const at::Tensor& x, const at::Tensor& scale,
                                                                           const at::Tensor& shift,
                                                                           const OptionalTensor& weight,
                                                                           const OptionalTensor& bias,
                                                                           std::optional<double> epsilon) {
    check_rank(x, "x", 2);
    RowProgram program{.layer = Layer::kAdaLayerNorm,
                       .x = x,
                       .norm = Norm::kLayer,
                       .epsilon = epsilon.value_or(1e-5),
                       .weight = checked_affine(weight, "weight", x.size(-1), x, "x"),
                       .bias = checked_affine(bias, "bias", x.size(-1), x, "x"),
                       .scale = checked_modulation(scale, "scale", x),
                       .shift = checked_modulation(shift, "shift", x)};
    check_epsilon(program.epsilon, "epsilon");
    program.out = fresh_like(x);
    if constexpr (kWithStatistics) {
      program.mean = fresh_statistic(x, 1);
      program.rstd = fresh_statistic(x, 1);
      run(program);
      return {program.out, program.mean, program.rstd};
    } else {
      run(program);
      return program.out;
    }
  }
};

struct LayerNorm : RowOperator {
  using RowOperator::RowOperator;

  ThreeTensors operator()(const at::Tensor& input, at::IntArrayRef shape, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, int64_t impl_mode) {
    const int64_t axes = shape.size();
    check_rank(input, "input", 0);
    CHECK_ARGUMENT(axes >= 1 && axes <= input.dim() && input.sizes().slice(input.dim() - axes) == shape,
                   "normalized_shape must be the last axes of input's shape, ", input.sizes(), ", got ", shape);
    check_epsilon(eps, "eps");
    check_between(impl_mode, "impl_mode", 0, 2);
    RowProgram program{.layer = Layer::kLayerNorm,
                       .x = input.flatten(-axes),
                       .norm = Norm::kLayer,
                       .epsilon = eps,
                       .weight = checked_affine(weight, "weight", shape, input, "input"),
                       .bias = checked_affine(bias, "bias", shape, input, "input"),
                       .impl_mode = static_cast<int32_t>(impl_mode)};
    for (const at::Tensor* operand : {&program.x, &program.weight, &program.bias}) {
      CHECK_ARGUMENT(impl_mode != 2 || !operand->defined() || operand->scalar_type() == at::kHalf,
                     "impl_mode 2 needs input, weight and bias in float16, got ", operand->scalar_type());
    }
    const at::Tensor out = fresh_like(input), mean = fresh_statistic(input, axes), rstd = fresh_statistic(input, axes);
    program.out = out.flatten(-axes);
    program.mean = mean.flatten(-axes);
    program.rstd = rstd.flatten(-axes);
    run(program);
    return {out, mean, rstd};
  }
};

struct RmsNorm : RowOperator {
  using RowOperator::RowOperator;

  at::Tensor operator()(const at::Tensor& x, const OptionalTensor& weight, double epsilon) {
    check_rank(x, "x", 1);
    check_epsilon(epsilon, "epsilon");
    const at::Tensor gain = checked_affine(weight, "weight", x.size(-1), x, "x"), out = fresh_like(x);
    run({.layer = Layer::kRmsNorm, .x = x, .out = out, .norm = Norm::kRms, .epsilon = epsilon, .weight = gain});
    return out;
  }
};

struct MulAdd : RowOperator {
  using RowOperator::RowOperator;
  const char* names[3] = {"a", "b", "c"};

  at::Tensor operator()(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
    check_rank(a, names[0], 1);
    check_parameter(b, names[1], a, names[0]);
    check_parameter(c, names[2], a, names[0]);
    CHECK_ARGUMENT(b.sizes() == a.sizes(), names[1], " must have ", names[0], "'s shape, ", a.sizes(), ", got ",
                   b.sizes());
    CHECK_ARGUMENT(c.dim() == a.dim() && at::is_expandable_to(c.sizes(), a.sizes()), names[2],
                   " must have the rank of ", names[0], ", ", a.sizes(), ", and broadcast to it, got ", c.sizes());
    const at::Tensor out = fresh_like(a);
    run({.layer = Layer::kMulAdd, .x = b, .out = out, .weight = c, .bias = a});
    return out;
  }
};

struct ResidualGateAdd : MulAdd {
  explicit ResidualGateAdd(RunRows run) : MulAdd(run) { std::ranges::copy(std::array{"x", "y", "gate"}, names); }
};

struct FastGelu : RowOperator {
  using RowOperator::RowOperator;

  at::Tensor operator()(const at::Tensor& x) {
    check_rank(x, "x", 0);
    const at::Tensor out = fresh_like(x);
    run({.layer = Layer::kFastGelu, .x = x, .out = x.dim() == 0 ? out.unsqueeze(0) : out, .fast_gelu = true});
    return out;
  }
};

}  // namespace

void RowOperator::run(const RowProgram& program) const {
  if (program.out.numel() > 0) run_rows(program);
}

void check_epsilon(double epsilon, const char* name) {
  CHECK_ARGUMENT(epsilon >= 0 && std::isfinite(epsilon), name, " must be finite and not negative, got ", epsilon);
}

void bind_mindie_layers(torch::Library& library, RunRows run) {
  library.impl("rope_mindie_sd", Rope(run));
  library.impl("adaln_mindie_sd", AdaLayerNorm<false>(run));
}

void bind_mindiesd_layers(torch::Library& library, RunRows run) {
  library.impl("rope", Rope(run));
  library.impl("adaln", AdaLayerNorm<false>(run));
  library.impl("adaln_v2", AdaLayerNorm<true>(run));
  library.impl("layernorm", LayerNorm(run));
  library.impl("rms_norm", RmsNorm(run));
  library.impl("mul_add", MulAdd(run));
  library.impl("residual_gate_add", ResidualGateAdd(run));
  library.impl("fast_gelu", FastGelu(run));
}

}  // namespace mindiesd
