# The NPU bindings. They need torch_npu's headers and library, but nothing of CANN.
add_library(mindiesd_npu SHARED
  csrc/npu/attention.cpp
  csrc/npu/block_quant.cpp
  csrc/npu/exec.cpp
  csrc/npu/layers.cpp
  csrc/npu/linear.cpp
  csrc/npu/norm_rope_concat.cpp)
set_target_properties(mindiesd_npu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(mindiesd_npu SYSTEM PRIVATE
  "${TORCH_NPU_ROOT}/include"
  "${TORCH_NPU_ROOT}/include/third_party/acl/inc")
target_link_directories(mindiesd_npu PRIVATE "${TORCH_NPU_ROOT}/lib")
target_link_libraries(mindiesd_npu PRIVATE mindiesd_ops mindiesd::torch torch_npu ${CMAKE_DL_LIBS})
target_link_options(mindiesd_npu PRIVATE LINKER:--no-undefined)
install(TARGETS mindiesd_npu LIBRARY DESTINATION .)
