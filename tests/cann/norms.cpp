// The normalisation kernels and the fast GELU.
#include "rows.h"

namespace {

// Weight and bias have x's dtype or, where CANN allows it, float32; both alike.
void require_affine(const aclTensor* x, const aclTensor* weight, const aclTensor* bias, bool may_be_float32) {
  const aclTensor* first = weight ? weight : bias;
  const int dtype = may_be_float32 && first && first->dtype == kFloat32 ? kFloat32 : x->dtype;
  for (const aclTensor* parameter : {weight, bias}) require_like(parameter, dtype, {x->shape.back()}, true);
}

std::function<void()> plan_adaln(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                 const aclTensor* weight, const aclTensor* bias, double epsilon, const aclTensor* out,
                                 const aclTensor* mean, const aclTensor* rstd, bool v2) {
  require(v2 || !is_ascend950(), kNoKernel, "this chip has only V2");
  require_floats(x, 2, 8);
  Index per_sample = x->shape;
  per_sample.erase(per_sample.end() - 2);
  for (const aclTensor* modulation : {scale, shift}) require_like(modulation, x->dtype, per_sample);
  require_affine(x, weight, bias, v2);
  require_like(out, x->dtype, x->shape);
  for (const aclTensor* statistic : {mean, rstd}) require_like(statistic, x->dtype, with_last(x->shape, 1), true);
  return [=] {
    poison({out, mean, rstd});
    for_each_row(*x, [&](const Index& index) {
      const Index sample(index.begin(), index.end() - 1);
      const Row gain = read_row(*scale, sample), offset = read_row(*shift, sample);
      Row row = read_row(*x, index);
      const Moments moments = normalise(row, true, epsilon, weight, bias);
      for (size_t i = 0; i < row.size(); ++i) row[i] = row[i] * (1 + gain[i]) + offset[i];
      write_row(out, index, row);
      write_row(mean, index, {moments.mean});
      write_row(rstd, index, {moments.rstd});
    });
  };
}

std::function<void()> plan_norm(const aclTensor* x, bool centred, double epsilon, const aclTensor* weight,
                                const aclTensor* bias, const aclTensor* out, const aclTensor* mean,
                                const aclTensor* rstd) {
  require_floats(x, 1, 8);
  require_affine(x, weight, bias, true);
  require_like(out, x->dtype, x->shape);
  require_like(mean, x->dtype, with_last(x->shape, 1), true);
  require_like(rstd, centred ? x->dtype : kFloat32, with_last(x->shape, 1), centred);
  return [=] {
    poison({out, mean, rstd});
    for_each_row(*x, [&](const Index& index) {
      Row row = read_row(*x, index);
      const Moments moments = normalise(row, centred, epsilon, weight, bias);
      write_row(out, index, row);
      write_row(mean, index, {moments.mean});
      write_row(rstd, index, {moments.rstd});
    });
  };
}

}  // namespace

extern "C" int aclnnAdaLayerNormGetWorkspaceSize(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                                 const aclTensor* weight, const aclTensor* bias, double epsilon,
                                                 aclTensor* out, uint64_t* size, aclOpExecutor** executor) {
  const auto plan = [&] { return plan_adaln(x, scale, shift, weight, bias, epsilon, out, nullptr, nullptr, false); };
  return prepare("aclnnAdaLayerNorm", {ARG(x), ARG(scale), ARG(shift), ARG(weight), ARG(bias), ARG(out)}, plan, size,
                 executor);
}
DEFINE_LAUNCH(aclnnAdaLayerNorm)

extern "C" int aclnnAdaLayerNormV2GetWorkspaceSize(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                                   const aclTensor* weight, const aclTensor* bias, double epsilon,
                                                   aclTensor* out, aclTensor* mean, aclTensor* rstd, uint64_t* size,
                                                   aclOpExecutor** executor) {
  const auto plan = [&] { return plan_adaln(x, scale, shift, weight, bias, epsilon, out, mean, rstd, true); };
  return prepare("aclnnAdaLayerNormV2",
                 {ARG(x), ARG(scale), ARG(shift), ARG(weight), ARG(bias), ARG(out), ARG(mean), ARG(rstd)}, plan, size,
                 executor);
}
DEFINE_LAUNCH(aclnnAdaLayerNormV2)

extern "C" int aclnnLayerNormWithImplModeGetWorkspaceSize(const aclTensor* x, const aclIntArray* shape,
                                                          const aclTensor* weight, const aclTensor* bias, double eps,
                                                          aclTensor* out, aclTensor* mean, aclTensor* rstd,
                                                          int32_t mode, uint64_t* size, aclOpExecutor** executor) {
  const int64_t implMode = mode;
  const auto plan = [&] {
    require(x && shape && shape->values == Index{x->shape.back()}, kInvalidArgument, "only the last axis is modelled");
    require(mode == 0 || mode == 1 || (mode == 2 && x->dtype == kFloat16), kInvalidArgument, "bad implMode");
    return plan_norm(x, true, eps, weight, bias, out, mean, rstd);
  };
  return prepare("aclnnLayerNormWithImplMode",
                 {ARG(x), ARG(shape), ARG(weight), ARG(bias), ARG(out), ARG(mean), ARG(rstd), ARG(implMode)}, plan,
                 size, executor);
}
DEFINE_LAUNCH(aclnnLayerNormWithImplMode)

extern "C" int aclnnRmsNormGetWorkspaceSize(const aclTensor* x, const aclTensor* gamma, double epsilon,
                                            const aclTensor* out, const aclTensor* rstd, uint64_t* size,
                                            aclOpExecutor** executor) {
  const auto plan = [&] {
    require(gamma, kNullArgument, "gamma is required");
    return plan_norm(x, false, epsilon, gamma, nullptr, out, nullptr, rstd);
  };
  return prepare("aclnnRmsNorm", {ARG(x), ARG(gamma), ARG(out), ARG(rstd)}, plan, size, executor);
}
DEFINE_LAUNCH(aclnnRmsNorm)

extern "C" int aclnnFastGeluGetWorkspaceSize(const aclTensor* x, aclTensor* out, uint64_t* size,
                                             aclOpExecutor** executor) {
  const auto plan = [&]() -> std::function<void()> {
    require_floats(x, 1, 8);
    require_like(out, x->dtype, x->shape);
    return [=] {
      for_each_row(*x, [&](const Index& index) {
        Row row = read_row(*x, index);
        for (double& value : row) value /= 1 + std::exp(-1.702 * value);
        write_row(out, index, row);
      });
    };
  };
  return prepare("aclnnFastGelu", {ARG(x), ARG(out)}, plan, size, executor);
}
DEFINE_LAUNCH(aclnnFastGelu)
