// Finds CANN's functions at run time. Needs neither torch nor CANN to build.
#pragma once

#include <string>

namespace mindiesd::npu {

// Searches the libraries in CANN's order: custom operator packages, the split libopapi_*.so, libopapi.so, and the old
// libaclnn_*.so. The environment is read once. Returns null if none has the symbol.
void* find_symbol(const std::string& name);

// The file that provides a symbol, or "" if there is none.
std::string library_of(const std::string& name);

// The libraries that could be opened, for error messages.
std::string searched_libraries();

}  // namespace mindiesd::npu
