cmake_minimum_required(VERSION 3.25)
project(halfstep VERSION 0.1.0 LANGUAGES CXX)

option(HALFSTEP_APPS "Build the halfstep program" ${PROJECT_IS_TOP_LEVEL})
option(HALFSTEP_DATA "Build halfstep::data, the readers and the tokenizer" ${HALFSTEP_APPS})
option(HALFSTEP_INSTALL "Make install rules" ${PROJECT_IS_TOP_LEVEL})
option(HALFSTEP_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(HALFSTEP_CUDA "Build the CUDA back end if the toolkit and cuDNN are found" ON)
option(HALFSTEP_ONEDNN "Use oneDNN 3 if it is found" ON)
option(HALFSTEP_MPI "Use MPI if it is found, to train in several processes" ON)
option(HALFSTEP_WERROR "Treat compiler warnings as errors" OFF)
set(HALFSTEP_CARDS "" CACHE STRING "Compute capabilities, such as 86, that get machine code beside CMAKE_CUDA_ARCHITECTURES")

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Compiling several files as one halves the time of a first build.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

# CMake makes room for an RPATH that it will rewrite on installing by padding it with colons, and to the loader an empty
# entry means the working folder. So binaries are built with their final RPATH, in folders laid out as when installed.
if(PROJECT_IS_TOP_LEVEL OR HALFSTEP_INSTALL)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
  list(PREPEND CMAKE_INSTALL_RPATH $ORIGIN/../lib)
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()

include(third_party/dependencies.cmake)

# Includes read "halfstep/core/tensor.h", whatever the checkout's folder is called.
set(halfstep_include ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${halfstep_include}/halfstep)
foreach(entry halfstep.h core kernels autograd amp nn optim apps tests)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${halfstep_include}/halfstep/${entry} SYMBOLIC)
endforeach()

# What every target of ours is compiled with. None of it reaches a program that links the library.
function(halfstep_configure target)
  target_include_directories(${target} PRIVATE ${halfstep_include})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic $<$<BOOL:${HALFSTEP_WERROR}>:-Werror>>)
  # Two warnings are about the standard library's own code. GCC 12 sees overlapping copies in std::string (its bug
  # 105329), and Clang 19 objects to what libstdc++'s stable_sort calls.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
  elseif(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 19)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-deprecated-declarations>)
  endif()
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp autograd/*.cpp amp/*.cpp nn/*.cpp optim/*.cpp)
add_library(halfstep ${sources})
add_library(halfstep::halfstep ALIAS halfstep)
halfstep_configure(halfstep)
target_include_directories(halfstep INTERFACE $<BUILD_INTERFACE:${halfstep_include}>)
target_compile_features(halfstep INTERFACE cxx_std_20)
# Eigen gets a name of its own here, so that it cannot clash with a program's other version of it.
set_source_files_properties(optim/hessian/tridiagonal.cpp PROPERTIES COMPILE_DEFINITIONS "Eigen=Eigen_halfstep;NDEBUG")
target_link_libraries(halfstep PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen> fmt::fmt nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
add_subdirectory(kernels)
add_subdirectory(apps/train)

if(HALFSTEP_DATA OR HALFSTEP_APPS)
  add_subdirectory(apps/data)
endif()
if(HALFSTEP_APPS)
  add_subdirectory(apps)
endif()
if(HALFSTEP_APPS AND HALFSTEP_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
if(HALFSTEP_INSTALL)
  include(third_party/install.cmake)
endif()
