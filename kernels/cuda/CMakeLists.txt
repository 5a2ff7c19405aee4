# Machine code for Hopper, and PTX that the driver compiles for any other card from Turing on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 90)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# CMake 3.25.1 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")

# A driver older than the toolkit refuses its PTX, so the cards that are there get machine code too. One that is newer than
# nvcc has a driver that is newer as well.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_to_nvcc)
foreach(card IN LISTS HALFSTEP_CARDS)
  if(card GREATER_EQUAL 75 AND known_to_nvcc MATCHES "sm_${card}\n" AND NOT card IN_LIST CMAKE_CUDA_ARCHITECTURES
     AND CMAKE_CUDA_ARCHITECTURES MATCHES "^[0-9]")
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${card}-real)
  endif()
endforeach()
list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
message(STATUS "halfstep: the CUDA architectures are ${architectures}")

# The module links nothing of halfstep's, so that it works beside a static library too. It has its own copy of the few
# plain functions that it needs.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
add_library(halfstep_cuda MODULE ${sources} ../loop_nest.cpp ../../core/dtype.cpp ../../core/layout.cpp ../../core/shape.cpp)
halfstep_configure(halfstep_cuda)
set_target_properties(halfstep_cuda PROPERTIES
  UNITY_BUILD OFF CUDA_STANDARD 20 CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${module_folder})
target_include_directories(halfstep_cuda SYSTEM PRIVATE ${HALFSTEP_CUDNN_INCLUDE})
target_compile_options(halfstep_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -lineinfo $<$<BOOL:${HALFSTEP_WERROR}>:-Werror=all-warnings>>)
target_link_libraries(halfstep_cuda PRIVATE CUDA::cudart CUDA::cublasLt ${HALFSTEP_CUDNN_LIBRARY} fmt::fmt ${CMAKE_DL_LIBS})
# The library loads it, so whoever builds one needs the other.
add_dependencies(halfstep halfstep_cuda)
