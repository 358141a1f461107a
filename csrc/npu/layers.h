#pragma once

#include "ops/rows.h"

namespace mindiesd::npu {

// Runs a program on CANN's fused kernel for it, or on stock operators where there is none for this shape or chip.
void run_rows(const RowProgram& program);

// CANN's kernels want one dtype. Mixed ones are cast upwards, to float32.
class OneDtype {
 public:
  explicit OneDtype(std::initializer_list<at::Tensor> tensors);
  at::Tensor input(const at::Tensor& tensor) const { return tensor.defined() ? tensor.to(type_) : tensor; }
  at::Tensor output(const at::Tensor& result) const;  // `result` itself, if CANN can write to it
  static void deliver(const at::Tensor& written, const at::Tensor& result);

 private:
  at::ScalarType type_;
};

}  // namespace mindiesd::npu
