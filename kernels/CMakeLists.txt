# Kernels are optimised in every kind of build. The flags let loops with sqrt and comparisons use vectors, and change no
# result: this is not -ffast-math.
set(kernel_flags -O3 -fno-math-errno -fno-trapping-math -fwrapv $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  list(TRANSFORM kernel_flags REPLACE -O3 -O1)
endif()

# Intel's cores from Skylake to Comet Lake slow down at a jump across a 32-byte boundary. Where a hot loop happened to
# end on one, it took 15% longer.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernel_flags "$<$<CXX_COMPILER_ID:GNU>:-Wa$<COMMA>>-mbranches-within-32B-boundaries")
endif()

function(halfstep_add_kernels target)
  add_library(${target} OBJECT ${ARGN})
  halfstep_configure(${target})
  target_compile_options(${target} PRIVATE ${kernel_flags})
  target_sources(halfstep PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *.cpp comm/network.cpp cpu/*.cpp cpu/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "cpu/(simd/eigen|onednn/[a-z_]*)\\.cpp$")
halfstep_add_kernels(halfstep_kernels ${sources})
target_link_libraries(halfstep_kernels PRIVATE fmt::fmt Eigen3::Eigen)
# Eigen gets a name of its own here, so that it cannot clash with a program's other version of it.
set_source_files_properties(cpu/tridiagonal.cpp PROPERTIES COMPILE_DEFINITIONS "Eigen=Eigen_halfstep;NDEBUG")
set_target_properties(halfstep_kernels PROPERTIES UNITY_BUILD OFF)

file(GLOB sources CONFIGURE_DEPENDS cpu/onednn/*.cpp)
if(halfstep_has_onednn)
  list(FILTER sources EXCLUDE REGEX "/absent\\.cpp$")
else()
  set(sources cpu/onednn/absent.cpp)
endif()
halfstep_add_kernels(halfstep_onednn ${sources})
target_link_libraries(halfstep_onednn PRIVATE fmt::fmt)
set_target_properties(halfstep_onednn PROPERTIES UNITY_BUILD OFF)

if(OpenMP_CXX_FOUND)
  target_link_libraries(halfstep_kernels PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(halfstep_onednn PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(halfstep PRIVATE ${OpenMP_CXX_LIBRARIES})
else()
  target_compile_options(halfstep_kernels PRIVATE -Wno-unknown-pragmas)
endif()

# The portable copy comes first, so that the linker takes from it any standard-library code that the copies share.
set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(flags_avx2 -mavx2 -mfma)
  set(flags_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
foreach(isa ${instruction_sets})
  halfstep_add_kernels(halfstep_eigen_${isa} cpu/simd/eigen.cpp)
  target_link_libraries(halfstep_eigen_${isa} PRIVATE Eigen3::Eigen)
  target_compile_definitions(halfstep_eigen_${isa} PRIVATE Eigen=Eigen_${isa} HALFSTEP_EIGEN_TABLE=eigen_${isa} NDEBUG)
  # GCC takes the intrinsics' deliberately undefined vectors for mistakes.
  target_compile_options(halfstep_eigen_${isa} PRIVATE ${flags_${isa}}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
endforeach()

# oneDNN would be a third of the package, so that has the same objects linked once more without it.
if(PROJECT_IS_TOP_LEVEL AND BUILD_SHARED_LIBS)
  get_target_property(objects halfstep SOURCES)
  list(FILTER objects INCLUDE REGEX "TARGET_OBJECTS:halfstep_")
  list(REMOVE_ITEM objects $<TARGET_OBJECTS:halfstep_onednn>)
  get_target_property(libraries halfstep LINK_LIBRARIES)
  add_library(halfstep_without_onednn SHARED EXCLUDE_FROM_ALL $<TARGET_OBJECTS:halfstep> ${objects} cpu/onednn/absent.cpp)
  halfstep_configure(halfstep_without_onednn)
  target_link_libraries(halfstep_without_onednn PRIVATE ${libraries})
  set_target_properties(halfstep_without_onednn PROPERTIES
    UNITY_BUILD OFF OUTPUT_NAME halfstep LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/without-onednn)
endif()
if(halfstep_has_onednn)
  target_include_directories(halfstep_onednn SYSTEM PRIVATE ${HALFSTEP_DNNL_INCLUDE})
  target_link_libraries(halfstep PRIVATE ${HALFSTEP_DNNL_LIBRARY})
endif()

if(CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(module_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
else()
  set(module_folder ${CMAKE_CURRENT_BINARY_DIR})
endif()
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  "HALFSTEP_BUILT_IN=\"${module_folder}\";HALFSTEP_INSTALLED_IN=\"${CMAKE_INSTALL_PREFIX}/lib\"")
if(halfstep_has_cuda)
  add_subdirectory(cuda)
endif()
if(halfstep_has_mpi)
  add_subdirectory(comm)
endif()
