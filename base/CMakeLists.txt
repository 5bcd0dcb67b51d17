roundel_layer(base SOURCES
  failure.cc horovod_variables.cc layout.cc log.cc module.cc process.cc remarks.cc setting_parsers.cc
  settings.cc settings_table.cc spelling.cc)
target_include_directories(roundel_base_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(roundel_base_headers INTERFACE ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_base_headers INTERFACE fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(roundel_base PRIVATE spdlog::spdlog)
