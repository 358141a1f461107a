# The native build. mindiesd/_native/builder.py configures it, for pip and for rebuilds at import alike.
cmake_minimum_required(VERSION 3.24)
project(mindiesd LANGUAGES CXX)

option(MINDIESD_WERROR "Treat warnings in our own code as errors" OFF)
option(MINDIESD_HOPPER "Build the Hopper kernel, which needs nvcc and a CUDA build of torch" OFF)
set(TORCH_NPU_ROOT "" CACHE PATH "The torch_npu package folder; empty leaves the NPU bindings out")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# Only our own folder: torch and torch_npu are loaded first, from wherever they are installed.
set(CMAKE_INSTALL_RPATH "$ORIGIN")

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${MINDIESD_WERROR}>:-Werror>>")

include(cmake/Torch.cmake)
include(cmake/CpuKernels.cmake)

# Parsing torch's headers dominates the build, so each library is one translation unit.
file(GLOB shared_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
file(GLOB device_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp csrc/cuda/*.cpp)
add_library(mindiesd_ops SHARED csrc/schemas.cpp csrc/autograd.cpp ${shared_sources} ${device_sources})
set_target_properties(mindiesd_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(mindiesd_ops PRIVATE mindiesd::torch)
mindiesd_add_cpu_kernels(mindiesd_ops)

add_library(aclnn_symbols OBJECT csrc/npu/symbols.cpp)
target_link_libraries(aclnn_symbols PUBLIC ${CMAKE_DL_LIBS})
target_link_libraries(mindiesd_ops PRIVATE aclnn_symbols)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp)
target_compile_options(_C PRIVATE -O0)
target_compile_definitions(_C PRIVATE
  _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI}
  MINDIESD_TORCH_VERSION="${TORCH_VERSION}"
  MINDIESD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_compile_definitions(aclnn_symbols PRIVATE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_link_libraries(_C PRIVATE mindiesd_ops)
install(TARGETS mindiesd_ops _C LIBRARY DESTINATION .)

if(TORCH_NPU_ROOT)
  include(cmake/Npu.cmake)
endif()
if(MINDIESD_HOPPER)
  include(cmake/Hopper.cmake)
endif()
