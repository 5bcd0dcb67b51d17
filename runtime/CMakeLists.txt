find_package(nlohmann_json REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
roundel_layer(runtime BELOW collectives SOURCES ${sources})
target_link_libraries(roundel_runtime PRIVATE nlohmann_json::nlohmann_json)
# That library is slow to compile, and need not be compiled again whenever the runtime changes.
set_source_files_properties(diagnostics/json_text.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
