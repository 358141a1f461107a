// Finds CANN's functions at run time. Needs neither torch nor CANN to build.
#pragma once

#include <string>
#include <string_view>

namespace mindiesd::npu {

struct AclnnOperator {
  const char* name;
  const char* since;  // the CANN release that is known to have it
};

inline constexpr AclnnOperator kAclnnOperators[] = {
    {"aclnnRainFusionAttention", "8.5.1"},
    {"aclnnBlockSparseAttention", "9.0.0"},
    {"aclnnBlockSparseAttentionV2", "9.1.0"},
    {"aclnnBlockSparseAttentionGrad", "9.1.0"},
    {"aclnnDynamicBlockQuant", "8.5.0"},
    {"aclnnDynamicQuantV2", "8.5.0"},
    {"aclnnDynamicMxQuant", "9.0.0"},
    {"aclnnQuantMatmulV5", "8.5.0"},
    {"aclnnRotaryPositionEmbedding", "8.5.0"},
    {"aclnnAdaLayerNorm", "8.5.0"},
    {"aclnnAdaLayerNormV2", "8.5.0"},
    {"aclnnLayerNormWithImplMode", "8.5.0"},
    {"aclnnRmsNorm", "8.5.0"},
    {"aclnnFastGelu", "8.5.0"},
    {"aclnnNormRopeConcat", "8.5.0"},
};

consteval const char* release_with(std::string_view name) {
  for (const AclnnOperator& each : kAclnnOperators) {
    if (each.name == name) return each.since;
  }
  throw "this operator is missing from kAclnnOperators";
}

// Searches the libraries in CANN's order: custom operator packages, the split libopapi_*.so, libopapi.so, and the old
// libaclnn_*.so. The environment is read once. Returns null if none has the symbol.
void* find_symbol(const std::string& name);

// The file that provides a symbol, or "" if there is none.
std::string library_of(const std::string& name);

// The libraries that could be opened, for error messages.
std::string searched_libraries();

}  // namespace mindiesd::npu
