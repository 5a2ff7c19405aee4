file(GLOB_RECURSE sources CONFIGURE_DEPENDS cli/*.cpp resnet18/*.cpp t5/*.cpp bench/*.cpp)
add_executable(halfstep_program ${sources})
set_target_properties(halfstep_program PROPERTIES OUTPUT_NAME halfstep)
halfstep_configure(halfstep_program)
target_include_directories(halfstep_program SYSTEM PRIVATE ${HALFSTEP_toml_INCLUDE})
target_compile_definitions(halfstep_program PRIVATE HALFSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(halfstep_program PRIVATE halfstep_train halfstep_data fmt::fmt nlohmann_json::nlohmann_json CLI11::CLI11)
# No hot loop lives here, and the parsers of flags and JSON take twice as long to build at -O2.
target_compile_options(halfstep_program PRIVATE -O1)
