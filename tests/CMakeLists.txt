file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/tests/(peer|api|stand_ins)/[^/]*$")
add_executable(halfstep_tests ${sources})
halfstep_configure(halfstep_tests)
# Only these two files know a path, so the compiler's cache has the others for any checkout.
set_source_files_properties(support.cpp PROPERTIES COMPILE_DEFINITIONS HALFSTEP_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
set_source_files_properties(apps/workplace.cpp PROPERTIES COMPILE_DEFINITIONS
  HALFSTEP_LAUNCHER="$<IF:$<BOOL:${halfstep_has_mpi}>,${MPIEXEC_EXECUTABLE},mpirun>")
# The work is done in the library, and optimising the tests would only make them slow to build.
target_compile_options(halfstep_tests PRIVATE -O0)
target_link_libraries(halfstep_tests PRIVATE
  halfstep_train halfstep_data Catch2::Catch2 fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB PNG::PNG JPEG::JPEG
  OpenSSL::Crypto ${halfstep_data_libraries} ${CMAKE_DL_LIBS})
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(halfstep_tests SYSTEM PRIVATE ${HALFSTEP_DLPACK_INCLUDE} ${halfstep_data_includes})
add_dependencies(halfstep_tests halfstep_program)
add_test(NAME halfstep COMMAND halfstep_tests)

if(halfstep_has_cuda AND halfstep_has_mpi AND EXISTS ${CUDAToolkit_LIBRARY_DIR}/libnccl.so.2)
  add_library(halfstep_nccl_stand_in SHARED stand_ins/nccl.cpp)
  halfstep_configure(halfstep_nccl_stand_in)
  set_target_properties(halfstep_nccl_stand_in PROPERTIES
    OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/stand-in)
  target_link_libraries(halfstep_nccl_stand_in PRIVATE CUDA::cudart MPI::MPI_CXX)
  add_dependencies(halfstep_tests halfstep_nccl_stand_in)
endif()

if(halfstep_has_cuda)
  add_library(halfstep_cuda_quirks SHARED stand_ins/cuda_quirks.cpp)
  halfstep_configure(halfstep_cuda_quirks)
  set_target_properties(halfstep_cuda_quirks PROPERTIES
    OUTPUT_NAME cuda_quirks LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/stand-in)
  target_include_directories(halfstep_cuda_quirks SYSTEM PRIVATE ${HALFSTEP_CUDNN_INCLUDE})
  target_link_libraries(halfstep_cuda_quirks PRIVATE CUDA::cudart ${CMAKE_DL_LIBS})
  add_dependencies(halfstep_tests halfstep_cuda_quirks)
endif()

# Built only so that they keep compiling. docs/testing.md says what they are for.
add_library(halfstep_other_programs OBJECT peer/dump.cpp peer/models.cpp peer/ops.cpp peer/pixels.cpp peer/t5_tokens.cpp peer/tiny_op.cpp
  api/library.cpp api/data.cpp api/additions.cpp)
halfstep_configure(halfstep_other_programs)
set_target_properties(halfstep_other_programs PROPERTIES UNITY_BUILD OFF)
target_include_directories(halfstep_other_programs SYSTEM PRIVATE ${HALFSTEP_DLPACK_INCLUDE})
target_compile_options(halfstep_other_programs PRIVATE -O0)
