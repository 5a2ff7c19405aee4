# A project that pulls halfstep in as a user's would.
cmake_minimum_required(VERSION 3.25)
project(embedding LANGUAGES CXX)

include(FetchContent)
FetchContent_Declare(halfstep SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../..)
FetchContent_MakeAvailable(halfstep)
if(TARGET halfstep_program OR TARGET halfstep_tests)
  message(FATAL_ERROR "an embedded halfstep must build the library alone")
endif()

add_executable(embedding main.cpp)
target_link_libraries(embedding PRIVATE halfstep::halfstep)
