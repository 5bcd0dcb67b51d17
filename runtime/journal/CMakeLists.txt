find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
target_sources(roundel_runtime PRIVATE ${sources})
target_link_libraries(roundel_runtime PRIVATE nlohmann_json::nlohmann_json)
# Its library is slow to compile, and need not be again whenever the runtime changes.
set_source_files_properties(json_text.cc TARGET_DIRECTORY roundel_runtime
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
