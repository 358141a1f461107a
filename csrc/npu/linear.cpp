// The quantised linear layers: one kernel rounds the activations, and another multiplies and scales.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "npu/exec.h"
#include "ops/check.h"

namespace mindiesd::npu {
namespace {

at::Tensor empty_product(const at::Tensor& x, const at::Tensor& weight) {
  CHECK_ARGUMENT(x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16,
                 "a quantised layer must be float16 or bfloat16 on the NPU, got ", x.scalar_type());
  check_device(weight, "weight", x, "x");
  return at::empty({x.size(0), weight.size(0)}, x.options());
}

// CANN reads the weight where it lies, as the transposed view of a dense matrix, and takes no other view.
void multiply_quantized(const at::Tensor& x, const at::Tensor& x_scale, const at::Tensor& weight,
                        const at::Tensor& weight_scale, const OptionalTensor& bias, int64_t group_sizes,
                        const at::Tensor& out) {
  EXEC_NPU_CMD(aclnnQuantMatmulV5, x, weight.t(), x_scale, weight_scale, nullptr, nullptr, nullptr, nullptr,
               bias ? bias->contiguous() : at::Tensor(), false, false, group_sizes, out);
}

at::Tensor linear_int8(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& weight_scale,
                       const OptionalTensor& bias) {
  CHECK_ARGUMENT(chip() != Chip::kOlder, "W8A8_DYNAMIC needs an A2, A3 or 950, and cannot run on ", chip_name());
  CHECK_ARGUMENT(chip() == Chip::k950 || x.size(1) <= 65535, "W8A8_DYNAMIC takes at most 65535 input features on ",
                 chip_name(), ", got ", x.size(1));
  const at::Tensor out = empty_product(x, weight);
  if (out.numel() == 0) return out;
  const at::Tensor values = at::empty(x.sizes(), x.options().dtype(at::kChar));
  const at::Tensor scale = at::empty({x.size(0)}, x.options().dtype(at::kFloat));
  EXEC_NPU_CMD(aclnnDynamicQuantV2, x, nullptr, nullptr, int64_t{ACL_INT8}, values, scale, nullptr);
  multiply_quantized(values, scale, weight.contiguous(), weight_scale.contiguous().view({-1}), bias, 0, out);
  return out;
}

at::Tensor linear_mxfp8(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& weight_scale,
                        const OptionalTensor& bias) {
  constexpr int64_t kGroup = 32, kLastAxis = -1, kE4M3 = 36, kRoundExponentDown = 0;
  constexpr int64_t kGroupSizes = int64_t{1} << 32 | 1 << 16 | kGroup;  // along M, N and K
  CHECK_ARGUMENT(chip() == Chip::k950, "W8A8_MXFP8 needs an Ascend 950, and cannot run on ", chip_name(),
                 ", which has no FP8; use W8A8_DYNAMIC");
  const at::Tensor out = empty_product(x, weight);
  if (out.numel() == 0) return out;
  // CANN keeps the exponents in pairs.
  const int64_t pairs = ceil_div(x.size(1), 2 * kGroup);
  const at::Tensor values = at::empty(x.sizes(), x.options().dtype(at::kFloat8_e4m3fn));
  const at::Tensor scale = at::empty({x.size(0), pairs, 2}, x.options().dtype(at::kByte)).view(at::kFloat8_e8m0fnu);
  EXEC_NPU_CMD(aclnnDynamicMxQuant, x, kLastAxis, "rint", kE4M3, kGroup, kRoundExponentDown, values, scale);
  const at::Tensor even = weight_scale.size(1) % 2 ? at::constant_pad_nd(weight_scale, {0, 1}) : weight_scale;
  const at::Tensor paired = even.contiguous().view({weight.size(0), pairs, 2}).view(at::kFloat8_e8m0fnu);
  multiply_quantized(values, scale, weight.contiguous().view(at::kFloat8_e4m3fn), paired.transpose(0, 1), bias,
                     kGroupSizes, out);
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, PrivateUse1, m) {
  m.impl("linear_int8", linear_int8);
  m.impl("linear_mxfp8", linear_mxfp8);
}

}  // namespace mindiesd::npu
