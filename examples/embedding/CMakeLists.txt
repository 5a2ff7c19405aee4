# A project of its own. It takes an installed halfstep if CMAKE_PREFIX_PATH leads to one, and otherwise fetches it from
# -DHALFSTEP_URL=..., any address that git can clone.
cmake_minimum_required(VERSION 3.25)
project(embedding LANGUAGES CXX)

find_package(halfstep QUIET)
if(NOT halfstep_FOUND)
  include(FetchContent)
  FetchContent_Declare(halfstep GIT_REPOSITORY "${HALFSTEP_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(halfstep)
endif()

add_executable(embedding ../adahessian.cpp)
target_link_libraries(embedding PRIVATE halfstep::halfstep)

add_executable(with_fit ../char_gpt.cpp)
target_link_libraries(with_fit PRIVATE halfstep::train)
