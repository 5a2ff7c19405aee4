file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(halfstep_data ${sources})
add_library(halfstep::data ALIAS halfstep_data)
halfstep_configure(halfstep_data)
set_target_properties(halfstep_data PROPERTIES EXPORT_NAME data)
target_include_directories(halfstep_data SYSTEM PRIVATE ${halfstep_data_includes})
target_compile_options(halfstep_data PRIVATE -fopenmp-simd)
target_link_libraries(halfstep_data PUBLIC halfstep PRIVATE
  fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB PNG::PNG JPEG::JPEG CURL::libcurl OpenSSL::Crypto
  ${halfstep_data_libraries})

set(third_party ${PROJECT_SOURCE_DIR}/third_party)
file(GLOB embedded_files ${third_party}/fashion-mnist/*.gz ${third_party}/imagenet/*.txt)
set_source_files_properties(images/embedded.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFSTEP_THIRD_PARTY="${third_party}" OBJECT_DEPENDS "${embedded_files}")

if(HALFSTEP_ICONV_LIBRARY)
  target_link_libraries(halfstep_data PRIVATE ${HALFSTEP_ICONV_LIBRARY})
endif()
