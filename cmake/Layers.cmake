# Each layer sees its own headers and those of the layers that it links, and no others. For that,
# its include path is a folder that holds nothing but a link to it.
function(roundel_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "BELOW" "SOURCES")
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)

  add_library(roundel_${name}_headers INTERFACE)
  target_include_directories(roundel_${name}_headers INTERFACE ${view})
  add_library(roundel_${name} STATIC ${layer_SOURCES})
  target_link_libraries(roundel_${name} PUBLIC roundel_${name}_headers)
  # Compiled as one, a layer builds faster, and a small call's many short steps are inlined.
  set_target_properties(roundel_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(layer_BELOW)
    target_link_libraries(roundel_${name}_headers INTERFACE roundel_${layer_BELOW}_headers)
    target_link_libraries(roundel_${name} PUBLIC roundel_${layer_BELOW})
  endif()
endfunction()

# A backend that the core loads at run time. It takes headers from its layer, but no code.
function(roundel_module name layer)
  add_library(roundel_${name} MODULE ${ARGN})
  target_link_libraries(roundel_${name} PRIVATE roundel_${layer}_headers)
  target_link_options(roundel_${name} PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS roundel_${name} DESTINATION ${ROUNDEL_LIB_DIR})
endfunction()
