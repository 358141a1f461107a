// The fused layers: each checks its arguments, allocates its outputs and hands a RowProgram to the device.
#pragma once

#include <torch/library.h>

#include <tuple>

#include "ops/rows.h"

namespace mindiesd {

using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// Operators are function objects, so that one compiled copy of each operator serves every device.
struct RowOperator {
  explicit RowOperator(RunRows run) : run_rows(run) {}
  void run(const RowProgram& program) const;  // skips empty ones
  RunRows run_rows;
};

void check_epsilon(double epsilon, const char* name);

// Registers every fused layer that lives in `library`'s namespace, apart from norm_rope_concat.
void bind_mindie_layers(torch::Library& library, RunRows run);
void bind_mindiesd_layers(torch::Library& library, RunRows run);

}  // namespace mindiesd
