// The matrix products and muls_add. They are composed of other operators, which bring gradients, autocast and fakes
// with them. ATen's products are the best on every device.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "ops/limits.h"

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
    check_elements(tensor.sym_sizes(), name);
    return transposed.value_or(false) ? tensor.mT() : tensor;
  }
};

at::Tensor product_plus(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  if (b.dim() == 2) return at::linear(a, b.mT(), bias);
  return at::baddbmm(bias, a, b.expand_symint({a.sym_size(0), -1, -1}));
}

// ATen takes a bias only in the factors' dtype. What that cannot hold is added afterwards, so that it is not lost
// where the bias cancels the product.
at::Tensor product_plus_finer_bias(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  const auto dtype = a.scalar_type();
  const double largest = dtype == at::kHalf ? float(std::numeric_limits<at::Half>::max())
                                            : float(std::numeric_limits<at::BFloat16>::max());
  const at::Tensor exact = bias.to(at::kFloat), rounded = exact.detach().clamp(-largest, largest).to(dtype);
  return product_plus(a, b, rounded).add(exact.sub(rounded)).to(dtype);
}

at::Tensor multiply(const Factor& left, const Factor& right, const OptionalTensor& given_bias,
                    const OptionalTensor& offset_w, std::optional<int64_t> offset_x) {
  check_absent(offset_w, "offset_w", "integer quantisation is not supported");
  CHECK_ARGUMENT(offset_x.value_or(0) == 0, "offset_x must be 0 because integer quantisation is not supported, got ",
                 *offset_x);
  const at::Tensor a = left.checked(), b = right.checked();
  // Autocast brings the factors to one dtype inside the product.
  const bool under_autocast =
      !c10::impl::tls_local_dispatch_key_set().excluded_.has_all(a.key_set() & c10::autocast_dispatch_keyset);
  if (under_autocast) {
    check_device(b, right.name, a, left.name);
  } else {
    check_alike(b, right.name, a, left.name);
  }
  CHECK_ARGUMENT(a.sym_size(-1) == b.sym_size(-2), right.name, " must have ", a.sym_size(-1),
                 " rows after transposition, to match ", left.name, ", got shape ", b.sym_sizes());
  CHECK_ARGUMENT(b.dim() == 2 || b.sym_size(0) == a.sym_size(0) || b.sym_size(0) == 1, right.name, " must have ",
                 left.name, "'s batch size, ", a.sym_size(0), ", or 1, got ", b.sym_size(0));
  auto shape = a.sym_sizes().vec();
  shape.back() = b.sym_size(-1);
  check_elements(shape, "the product");
  const at::Tensor bias = or_undefined(given_bias);
  if (!bias.defined()) return at::matmul(a, b);
  check_parameter(bias, "bias", a, left.name);
  CHECK_ARGUMENT(bias.dim() == 1 && bias.sym_size(0) == b.sym_size(-1), "bias must have shape [", b.sym_size(-1),
                 "], got ", bias.sym_sizes());
  const auto dtype = a.scalar_type();
  const bool is_finer = (dtype == at::kHalf || dtype == at::kBFloat16) && bias.scalar_type() != dtype;
  return is_finer && !under_autocast ? product_plus_finer_bias(a, b, bias) : product_plus(a, b, bias.to(dtype));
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
  check_elements(x.sym_sizes(), "x");
  CHECK_ARGUMENT(!std::isfinite(scale) || std::abs(scale) <= std::numeric_limits<float>::max(),
                 "scale must fit in float32, got ", scale);
  if (x.dim() == 0) return muls_add(x.unsqueeze(0), y.unsqueeze(0), scale).squeeze(0);
  // Not ATen's add, which rounds its factor to the tensors' dtype on the CPU.
  static const auto mul_add = c10::Dispatcher::singleton()
                                  .findSchemaOrThrow("mindiesd::mul_add", "")
                                  .typed<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&)>();
  c10::SymDimVector row(x.dim(), 1);
  row.back() = x.sym_size(-1);
  return mul_add.call(y, x, at::full_symint(row, scale, x.options().dtype(at::kFloat)));
}

}  // namespace

TORCH_LIBRARY_IMPL(mindie, CompositeImplicitAutograd, m) { bind_products(m, "_mindie_sd"); }

TORCH_LIBRARY_IMPL(mindiesd, CompositeImplicitAutograd, m) {
  bind_products(m, "");
  m.impl("muls_add", &muls_add);
}

}  // namespace mindiesd
