// Chooses the CPU kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace mindiesd::cpu {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this machine can run, fastest first.
const std::vector<InstructionSet>& supported_instruction_sets();

// The one that MINDIESD_CPU_ISA names, or else the fastest.
const InstructionSet& current_instruction_set();

}  // namespace mindiesd::cpu
