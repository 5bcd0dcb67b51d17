file(GLOB sources CONFIGURE_DEPENDS *.cc)
target_sources(roundel_runtime PRIVATE ${sources})
