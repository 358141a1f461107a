# mindiesd::torch, from the facts that the target torch reported. Torch's own CMake package is not used, because a CUDA
# build of it demands the CUDA toolkit.
foreach(fact TORCH_ROOT TORCH_VERSION TORCH_CXX11_ABI)
  if(NOT DEFINED ${fact})
    message(FATAL_ERROR "${fact} is not set. Build with `pip install .`, which asks torch for it.")
  endif()
endforeach()

# conda-forge's torch only links to its libraries, and its headers lie beside their real folder.
file(REAL_PATH "${TORCH_ROOT}/lib/libtorch_cpu.so" torch_library)
cmake_path(GET torch_library PARENT_PATH torch_libraries)
find_path(TORCH_HEADERS torch/library.h
  PATHS "${TORCH_ROOT}/include" "${torch_libraries}/../include" NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(mindiesd::torch INTERFACE IMPORTED)
target_include_directories(mindiesd::torch SYSTEM INTERFACE "${TORCH_HEADERS}")
target_compile_definitions(mindiesd::torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
target_link_directories(mindiesd::torch INTERFACE "${TORCH_ROOT}/lib")
target_link_libraries(mindiesd::torch INTERFACE c10 torch_cpu)

# Without OpenMP, at::parallel_for silently runs on one thread.
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(mindiesd::torch INTERFACE OpenMP::OpenMP_CXX)
