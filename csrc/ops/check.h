// Argument checks that several operators share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/Exception.h>

#include <optional>

// A mistake of the caller's. The Python wrappers recognise the prefix and raise ParametersInvalid.
#define CHECK_ARGUMENT(condition, ...) TORCH_CHECK(condition, "invalid argument: ", __VA_ARGS__)

namespace mindiesd {

using OptionalTensor = std::optional<at::Tensor>;

inline int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
inline at::Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(at::Tensor()); }

inline void check_activation(const at::Tensor& tensor, const char* name) {
  const auto dtype = tensor.scalar_type();
  CHECK_ARGUMENT(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, name,
                 " must be float32, float16 or bfloat16, got ", dtype);
}

inline void check_device(const at::Tensor& tensor, const char* name, const at::Tensor& first, const char* first_name) {
  CHECK_ARGUMENT(tensor.device() == first.device(), name, " must be on ", first_name, "'s device, ", first.device(),
                 ", got ", tensor.device());
}

inline void check_alike(const at::Tensor& tensor, const char* name, const at::Tensor& first, const char* first_name) {
  CHECK_ARGUMENT(tensor.scalar_type() == first.scalar_type(), name, " must have ", first_name, "'s dtype, ",
                 first.scalar_type(), ", got ", tensor.scalar_type());
  check_device(tensor, name, first, first_name);
}

// Weights, tables and modulation may have any floating-point dtype.
inline void check_parameter(const at::Tensor& tensor, const char* name, const at::Tensor& first,
                            const char* first_name) {
  CHECK_ARGUMENT(at::isFloatingType(tensor.scalar_type()), name, " must be floating-point, got ", tensor.scalar_type());
  check_device(tensor, name, first, first_name);
}

inline void check_absent(const OptionalTensor& tensor, const char* name, const char* reason) {
  CHECK_ARGUMENT(!tensor.has_value() || !tensor->defined(), name, " must be None because ", reason,
                 ", got a tensor of shape ", tensor->sym_sizes());
}

inline void check_between(int64_t value, const char* name, int64_t first, int64_t last) {
  CHECK_ARGUMENT(value >= first && value <= last, name, " must be between ", first, " and ", last, ", got ", value);
}

}  // namespace mindiesd
