file(GLOB sources CONFIGURE_DEPENDS *.cc process/*.cc reducer/*.cc watchdog/*.cc)
roundel_layer(runtime BELOW collectives SOURCES ${sources})
add_subdirectory(journal)
