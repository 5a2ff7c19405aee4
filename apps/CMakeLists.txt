file(GLOB data_sources CONFIGURE_DEPENDS data/*.cpp)
add_library(halfstep_data ${data_sources})
add_library(halfstep::data ALIAS halfstep_data)
halfstep_configure(halfstep_data)
target_compile_options(halfstep_data PRIVATE -fopenmp-simd)
target_link_libraries(halfstep_data PUBLIC halfstep PRIVATE
  fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB PNG::PNG JPEG::JPEG CURL::libcurl halfstep::exif halfstep::sentencepiece)

set(sample ${PROJECT_SOURCE_DIR}/third_party/fashion-mnist)
file(GLOB sample_files ${sample}/*.gz)
set_source_files_properties(data/sample.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFSTEP_SAMPLE_FOLDER="${sample}" OBJECT_DEPENDS "${sample_files}")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(halfstep_program ${sources})
set_target_properties(halfstep_program PROPERTIES OUTPUT_NAME halfstep)
halfstep_configure(halfstep_program)
target_compile_definitions(halfstep_program PRIVATE HALFSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(halfstep_program PRIVATE halfstep_data fmt::fmt nlohmann_json::nlohmann_json CLI11::CLI11)
# No hot loop lives here, and the parsers of flags and JSON take twice as long to build at -O2.
target_compile_options(halfstep_program PRIVATE -O1)
