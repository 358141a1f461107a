#include "npu/layers.h"

#include <ATen/ops/addcmul.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "npu/exec.h"
#include "ops/layers.h"

namespace mindiesd::npu {
namespace {

constexpr int64_t kMaxRank = 8;

// Undoes an expand, so that a broadcast table is recognised as one.
at::Tensor unexpanded(at::Tensor table) {
  for (int64_t dim = 0; dim < table.dim() - 1; ++dim) {
    if (table.stride(dim) == 0) table = table.narrow(dim, 0, 1);
  }
  return table;
}

// CANN infers the layout from the tables' shape, and on A2 and A3 has limits for each.
bool cann_can_rotate(const at::Tensor& x, const at::Tensor& table, Rotation rotation) {
  const int64_t width = x.size(-1), copies = x.numel() / table.numel();
  if (x.dim() != 3 && x.dim() != 4) return false;
  if (chip() == Chip::k950) return width <= 1024;
  if (width >= 896 || copies >= 1000) return false;
  if (x.dim() == 3) return table.size(1) == 1;
  const bool varies[] = {table.size(0) > 1, table.size(1) > 1, table.size(2) > 1};
  if (rotation == Rotation::kInterleave) return varies[0] + varies[1] + varies[2] <= 1;
  if (!varies[2]) return !(varies[0] && varies[1]) || x.size(0) < 1000;
  const bool aligned = width / 2 * x.element_size() % 32 == 0;
  return !varies[1] && x.size(0) < 1000 && (aligned ? x.size(0) * x.size(1) <= 8 * x.size(2) : width >= 80);
}

bool try_rope(const RowProgram& p) {
  const OneDtype cast({p.x, p.out, p.cos, p.sin});
  const at::Tensor x = cast.input(p.x), cos = unexpanded(p.cos), sin = unexpanded(p.sin);
  if (cos.dim() != x.dim() || cos.sizes() != sin.sizes() || !cann_can_rotate(x, cos, p.rotation)) return false;
  // With a single table row, A2 and A3 work only if one of the leading axes of x has size 1.
  const bool has_one_row = cos.numel() == x.size(-1);
  const auto rows = [&](const at::Tensor& t) { return has_one_row ? t.reshape({1, 1, -1, t.size(-1)}) : t; };
  const at::Tensor out = cast.output(p.out);
  const int64_t mode = p.rotation == Rotation::kInterleave;
  EXEC_NPU_CMD(aclnnRotaryPositionEmbedding, rows(x), rows(cast.input(cos)), rows(cast.input(sin)), mode, rows(out));
  cast.deliver(out, p.out);
  return true;
}

// CANN takes one row of modulation per sample, so with per-token modulation each token becomes a sample.
void adaln(const RowProgram& p) {
  const OneDtype cast({p.x, p.scale, p.shift, p.weight, p.bias});
  auto modulation_shape = p.x.sizes().vec();
  const bool per_token = p.scale.size(-2) > 1 || p.shift.size(-2) > 1;
  if (!per_token) modulation_shape.end()[-2] = 1;
  const int64_t width = p.x.size(-1), tokens = per_token ? 1 : p.x.size(-2);
  const auto rows = [&](const at::Tensor& t) { return t.defined() ? t.reshape({-1, tokens, t.size(-1)}) : t; };
  const auto modulation = [&](const at::Tensor& t) {
    return cast.input(t).expand(modulation_shape).reshape({-1, width});
  };
  const at::Tensor x = rows(cast.input(p.x)), scale = modulation(p.scale), shift = modulation(p.shift);
  const at::Tensor out = cast.output(p.out), mean = cast.output(p.mean), rstd = cast.output(p.rstd);
  if (p.mean.defined() || chip() == Chip::k950) {
    EXEC_NPU_CMD(aclnnAdaLayerNormV2, x, scale, shift, cast.input(p.weight), cast.input(p.bias), p.epsilon, rows(out),
                 rows(mean), rows(rstd));
  } else {
    EXEC_NPU_CMD(aclnnAdaLayerNorm, x, scale, shift, cast.input(p.weight), cast.input(p.bias), p.epsilon, rows(out));
  }
  cast.deliver(out, p.out);
  cast.deliver(mean, p.mean);
  cast.deliver(rstd, p.rstd);
}

// The norm kernels take float32 parameters beside any activation dtype.
void layer_norm(const RowProgram& p) {
  const OneDtype parameters({p.x, p.weight, p.bias}), results{p.x};
  const int64_t width = p.x.size(-1);
  const at::Tensor out = results.output(p.out);
  EXEC_NPU_CMD(aclnnLayerNormWithImplMode, p.x, at::IntArrayRef(width), parameters.input(p.weight),
               parameters.input(p.bias), p.epsilon, out, p.mean, p.rstd, p.impl_mode);
  results.deliver(out, p.out);
}

void rms_norm(const RowProgram& p) {
  const OneDtype parameters({p.x, p.weight}), results{p.x};
  const at::Tensor gain = p.weight.defined() ? parameters.input(p.weight) : at::ones({p.x.size(-1)}, p.x.options());
  auto shape = p.x.sizes().vec();
  shape.back() = 1;
  const at::Tensor out = results.output(p.out), rstd = at::empty(shape, p.x.options().dtype(at::kFloat));
  EXEC_NPU_CMD(aclnnRmsNorm, p.x, gain, p.epsilon, out, rstd);
  results.deliver(out, p.out);
}

// torch_npu binds aclnnAddcmul.
void mul_add(const RowProgram& p) {
  const OneDtype cast({p.x, p.weight, p.bias});
  at::Tensor out = cast.output(p.out);
  at::addcmul_out(out, cast.input(p.bias), cast.input(p.x), cast.input(p.weight));
  cast.deliver(out, p.out);
}

bool try_fused_kernel(const RowProgram& p) {
  if (chip() == Chip::kOlder || p.x.dim() > kMaxRank) return false;
  // CANN writes statistics only in the input's dtype, and beside a dense result.
  if (p.mean.defined() && (p.mean.scalar_type() != p.x.scalar_type() || !p.out.is_contiguous())) return false;
  switch (p.layer) {
    case Layer::kCombined:
      return false;
    case Layer::kRope:
      return try_rope(p);
    case Layer::kAdaLayerNorm:
      adaln(p);
      break;
    case Layer::kLayerNorm:
      layer_norm(p);
      break;
    case Layer::kRmsNorm:
      rms_norm(p);
      break;
    case Layer::kMulAdd:
      mul_add(p);
      break;
    case Layer::kFastGelu:
      EXEC_NPU_CMD(aclnnFastGelu, p.x.expand(p.out.sizes()), p.out);
      break;
    case Layer::kCopy:
      p.out.copy_(p.x);
      break;
  }
  return true;
}

}  // namespace

OneDtype::OneDtype(std::initializer_list<at::Tensor> tensors) : type_(tensors.begin()->scalar_type()) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.scalar_type() != type_) type_ = at::kFloat;
  }
}

at::Tensor OneDtype::output(const at::Tensor& result) const {
  if (!result.defined() || (result.scalar_type() == type_ && result.is_contiguous())) return result;
  return at::empty(result.sizes(), result.options().dtype(type_));
}

void OneDtype::deliver(const at::Tensor& written, const at::Tensor& result) {
  if (!written.is_same(result)) result.copy_(written);
}

void run_rows(const RowProgram& program) {
  if (try_fused_kernel(program)) return;
  TORCH_WARN_ONCE("mindiesd: CANN has no fused kernel for a layer of shape ", program.out.sizes(), " on ", chip_name(),
                  "; composing it from stock operators");
  run_with_aten(program);
}

TORCH_LIBRARY_IMPL(mindie, PrivateUse1, m) { bind_mindie_layers(m, run_rows); }
TORCH_LIBRARY_IMPL(mindiesd, PrivateUse1, m) { bind_mindiesd_layers(m, run_rows); }

}  // namespace mindiesd::npu
