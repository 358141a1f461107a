# The Hopper attention kernel. It compiles without a GPU.
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
enable_language(CUDA)

add_library(mindiesd_hopper SHARED csrc/cuda/hopper/launch.cu csrc/cuda/hopper/binding.cpp)
set_target_properties(mindiesd_hopper PROPERTIES CUDA_STANDARD 17)
target_include_directories(mindiesd_hopper SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(mindiesd_hopper PRIVATE mindiesd::torch c10_cuda)
install(TARGETS mindiesd_hopper LIBRARY DESTINATION .)
