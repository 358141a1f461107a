// Block FP8 quantisation on the NPU.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "npu/exec.h"
#include "ops/fp8.h"

namespace mindiesd::npu {
namespace {

std::tuple<at::Tensor, at::Tensor> quantize_blocks(const at::Tensor& x, int64_t block) {
  CHECK_ARGUMENT(chip() == Chip::k950, "float8_e4m3fn tensors need an Ascend 950, and this chip is ", chip_name());
  CHECK_ARGUMENT(block == 128 || block == 256 || block == 512, "block_size must be 128, 256 or 512 on the NPU, got ",
                 block);
  CHECK_ARGUMENT(x.dim() == 4, "x must have 4 dimensions, got shape ", x.sizes());
  const at::Tensor codes = at::empty(x.sizes(), x.options().dtype(kFp8));
  const at::Tensor scale =
      at::empty({x.size(0), x.size(1), ceil_div(x.size(2), block), ceil_div(x.size(3), kScaledChannels)},
                x.options().dtype(at::kFloat));
  if (x.numel() == 0) return {codes, scale};
  // CANN takes at most three axes, and in its older releases no float32.
  const at::Tensor input = (x.scalar_type() == at::kFloat ? x.to(at::kBFloat16) : x).flatten(0, 1);
  // CANN would make one NaN or infinity its whole tile's scale.
  const at::Tensor finite = input.nan_to_num(0, 0, 0);
  constexpr int64_t kAclFp8 = 36, kFp8Nan = 0x7f;
  EXEC_NPU_CMD(aclnnDynamicBlockQuant, finite, 0.0, "rint", kAclFp8, block, kScaledChannels, codes.flatten(0, 1),
               scale.flatten(0, 1));
  codes.view(at::kChar).flatten(0, 1).masked_fill_(input.ne(finite), kFp8Nan);
  return {codes, scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(mindiesd_internal, PrivateUse1, m) { m.impl("quantize_blocks", &quantize_blocks); }

}  // namespace mindiesd::npu
