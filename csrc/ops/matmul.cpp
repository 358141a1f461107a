// The matrix products and muls_add. ATen's are the best on every device, and bring gradients, autocast and fakes with
// them.
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <torch/library.h>

#include "ops/check.h"

namespace mindiesd {
namespace {

struct Factor {
  const char* name;
  const at::Tensor& tensor;
  std::optional<bool> transposed;
  int64_t least_rank, greatest_rank;

  at::Tensor checked() const {
    CHECK_ARGUMENT(at::isFloatingType(tensor.scalar_type()), name, " must be floating-point, got ",
                   tensor.scalar_type());
    CHECK_ARGUMENT(tensor.dim() >= least_rank && tensor.dim() <= greatest_rank, name, " must have ",
                   least_rank < greatest_rank ? "2 or " : "", greatest_rank, " dimensions, got shape ",
                   tensor.sym_sizes());
    return transposed.value_or(false) ? tensor.mT() : tensor;
  }
};

at::Tensor multiply(const Factor& left, const Factor& right, const OptionalTensor& given_bias,
                    const OptionalTensor& offset_w, std::optional<int64_t> offset_x) {
  check_absent(offset_w, "offset_w", "integer quantisation is not supported");
  CHECK_ARGUMENT(offset_x.value_or(0) == 0, "offset_x must be 0 because integer quantisation is not supported, got ",
                 *offset_x);
  const at::Tensor a = left.checked(), b = right.checked();
  // Autocast brings the factors to one dtype inside the product.
  if (!c10::impl::tls_local_dispatch_key_set().excluded_.has_all(a.key_set() & c10::autocast_dispatch_keyset)) {
    check_device(b, right.name, a, left.name);
  } else {
    check_alike(b, right.name, a, left.name);
  }
  CHECK_ARGUMENT(a.sym_size(-1) == b.sym_size(-2), right.name, " must have ", a.sym_size(-1),
                 " rows after transposition, to match ", left.name, ", got shape ", b.sym_sizes());
  CHECK_ARGUMENT(b.dim() == 2 || b.sym_size(0) == a.sym_size(0) || b.sym_size(0) == 1, right.name, " must have ",
                 left.name, "'s batch size, ", a.sym_size(0), ", or 1, got ", b.sym_size(0));
  at::Tensor bias = or_undefined(given_bias);
  if (!bias.defined()) return at::matmul(a, b);
  check_parameter(bias, "bias", a, left.name);
  CHECK_ARGUMENT(bias.dim() == 1 && bias.sym_size(0) == b.sym_size(-1), "bias must have shape [", b.sym_size(-1),
                 "], got ", bias.sym_sizes());
  bias = bias.to(a.scalar_type());
  if (b.dim() == 2) return at::linear(a, b.mT(), bias);
  return at::baddbmm(bias, a, b.expand_symint({a.sym_size(0), -1, -1}));
}

at::Tensor matmulv2(const at::Tensor& x1, const at::Tensor& x2, const OptionalTensor& bias,
                    const OptionalTensor& offset_w, std::optional<bool> transpose_x1, std::optional<bool> transpose_x2,
                    std::optional<int64_t> offset_x) {
  return multiply({"input_x1", x1, transpose_x1, 2, 2}, {"input_x2", x2, transpose_x2, 2, 2}, bias, offset_w, offset_x);
}

at::Tensor batchmatmulv2(const at::Tensor& x1, const at::Tensor& x2, const OptionalTensor& bias,
                         const OptionalTensor& offset_w, std::optional<bool> adj_x1, std::optional<bool> adj_x2,
                         std::optional<int64_t> offset_x) {
  return multiply({"input_x1", x1, adj_x1, 3, 3}, {"input_x2", x2, adj_x2, 2, 3}, bias, offset_w, offset_x);
}

// enable_hf32 only permits less precision. torch.npu.matmul.allow_hf32 decides.
at::Tensor batchmatmulv3(const at::Tensor& x1, const at::Tensor& x2, const OptionalTensor& bias,
                         const OptionalTensor& offset_w, std::optional<bool> adj_x1, std::optional<bool> adj_x2,
                         std::optional<int64_t> offset_x, std::optional<bool> /*enable_hf32*/) {
  return multiply({"x1", x1, adj_x1, 3, 3}, {"x2", x2, adj_x2, 2, 3}, bias, offset_w, offset_x);
}

at::Tensor batchmatmulv3duo(const at::Tensor& x1, const at::Tensor& x2, const OptionalTensor& bias,
                            const OptionalTensor& offset_w) {
  return multiply({"x1", x1, false, 3, 3}, {"x2", x2, false, 3, 3}, bias, offset_w, 0);
}

void bind_products(torch::Library& m, const std::string& suffix) {
  m.impl(("matmulv2" + suffix).c_str(), &matmulv2);
  m.impl(("batchmatmulv2" + suffix).c_str(), &batchmatmulv2);
  m.impl(("batchmatmulv3" + suffix).c_str(), &batchmatmulv3);
  m.impl(("batchmatmulv3duo" + suffix).c_str(), &batchmatmulv3duo);
}

at::Tensor muls_add(const at::Tensor& x, const at::Tensor& y, double scale) {
  check_activation(x, "x");
  check_alike(y, "y", x, "x");
  CHECK_ARGUMENT(y.sym_sizes() == x.sym_sizes(), "y must have x's shape, ", x.sym_sizes(), ", got ", y.sym_sizes());
  return y.add(x, scale).contiguous();
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CompositeImplicitAutograd, m) { bind_products(m, "_mindie_sd"); }

TORCH_LIBRARY_IMPL(mindiesd, CompositeImplicitAutograd, m) {
  bind_products(m, "");
  m.impl("muls_add", &muls_add);
}

}  // namespace mindiesd
