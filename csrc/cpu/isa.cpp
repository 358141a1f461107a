#include "cpu/isa.h"

#include <ATen/native/CPUBlas.h>
#include <c10/util/Exception.h>

#include <cstdlib>

namespace mindiesd::cpu {
namespace {

std::vector<InstructionSet> detect_instruction_sets() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool avx512_bf16 = avx512 && __builtin_cpu_supports("avx512bf16");
  std::vector<InstructionSet> sets;
  // ATen packs bfloat16 operands exactly when its small GEMM runs on AMX.
  if (avx512_bf16 && at::native::cpublas::could_pack(at::kBFloat16)) sets.push_back({"amx", &amx_kernels});
  if (avx512_bf16) sets.push_back({"avx512_bf16", &avx512_bf16_kernels});
  if (avx512) sets.push_back({"avx512", &avx512_kernels});
  if (avx2) sets.push_back({"avx2", &avx2_kernels});
  sets.push_back({"sse2", &sse2_kernels});
  return sets;
#else
  return {{"neon", &neon_kernels}};
#endif
}

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const auto sets = detect_instruction_sets();
  return sets;
}

const InstructionSet& current_instruction_set() {
  const auto& sets = supported_instruction_sets();
  const char* forced = std::getenv("MINDIESD_CPU_ISA");
  if (!forced || !*forced) return sets.front();
  for (const InstructionSet& set : sets) {
    if (set.name == forced) return set;
  }
  std::string names;
  for (const InstructionSet& set : sets) names += (names.empty() ? "" : ", ") + set.name;
  TORCH_CHECK(false, "MINDIESD_CPU_ISA must be one that this machine runs (", names, "), got '", forced, "'");
}

}  // namespace mindiesd::cpu
