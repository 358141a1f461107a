// Facts about this build and this machine. The operators go through the dispatcher, not through this module.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/isa.h"
#include "npu/symbols.h"

PYBIND11_MODULE(_C, m) {
  m.attr("torch_version") = MINDIESD_TORCH_VERSION;
  m.attr("compiler") = MINDIESD_COMPILER;
  m.def("instruction_set", [] { return mindiesd::cpu::current_instruction_set().name; });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : mindiesd::cpu::supported_instruction_sets()) names.push_back(set.name);
    return names;
  });
  m.def("aclnn_functions", [] {
    std::vector<std::string> names;
    for (const auto& each : mindiesd::npu::kAclnnOperators) names.push_back(each.name);
    return names;
  });
  m.def("aclnn_library", &mindiesd::npu::library_of);
}
