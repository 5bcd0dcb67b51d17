file(GLOB sources CONFIGURE_DEPENDS *.cc reducer/*.cc watchdog/*.cc)
roundel_layer(runtime BELOW collectives SOURCES ${sources})
add_subdirectory(journal)
