// Normalises Q and K, joins the main and encoder streams, rotates, and transposes to BNSD.
#pragma once

#include "ops/layers.h"

namespace mindiesd {

// A checked call, with its outputs allocated.
struct NormRopeConcat {
  enum Operand { kQuery, kKey, kValue };
  enum NormType { kNoNorm, kLayerNorm, kAffineLayerNorm, kRmsNorm, kAffineRmsNorm };

  struct Part {
    at::Tensor x{}, weight{}, bias{}, mean{}, rstd{};  // parameters are undefined unless the norm type reads them
    int64_t norm_type = kNoNorm;

    bool has_layer_norm() const { return norm_type == kLayerNorm || norm_type == kAffineLayerNorm; }
  };

  std::array<Part, 3> main, encoder;
  at::Tensor sin, cos;  // undefined without a rotation
  int64_t rope_type, concat_order;
  double eps;
  bool is_training;
  std::array<at::Tensor, 3> outputs;
};

// A device's own kernel for the whole operator. It returns false to leave the call to row programs.
using RunWhole = bool (*)(const NormRopeConcat&);

void bind_norm_rope_concat(torch::Library& library, RunRows run_rows, RunWhole run_whole = nullptr);

}  // namespace mindiesd
