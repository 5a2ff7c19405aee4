# The tests run each of these, but for the one that draws the course's figures. A reader needs only `./run exec FILE`.
file(GLOB sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/course/programs/*.cpp
  ${PROJECT_SOURCE_DIR}/course/figures/*.cpp)
add_custom_target(halfstep_examples)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${source})
  halfstep_configure(example_${name})
  set_target_properties(example_${name} PROPERTIES UNITY_BUILD OFF)
  # The work is done in the library, but for the two lessons that have loops of their own.
  if(name MATCHES "^(00_one_file|10_matmul)$")
    target_compile_options(example_${name} PRIVATE -O2)
  else()
    target_compile_options(example_${name} PRIVATE -O0)
  endif()
  target_link_libraries(example_${name} PRIVATE halfstep_train)
  add_dependencies(halfstep_examples example_${name})
endforeach()
