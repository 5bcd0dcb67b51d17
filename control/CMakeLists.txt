file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
roundel_layer(control BELOW base SOURCES ${sources})
target_link_libraries(roundel_control PRIVATE PkgConfig::hwloc PkgConfig::sodium)
