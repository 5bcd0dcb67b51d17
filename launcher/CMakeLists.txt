add_library(roundel_loopback MODULE loopback.cc)
target_link_libraries(roundel_loopback PRIVATE ${CMAKE_DL_LIBS})
# It must not bring the compiler's libstdc++ into an mpirun that has its own.
target_link_options(roundel_loopback PRIVATE LINKER:--as-needed)
install(TARGETS roundel_loopback DESTINATION ${ROUNDEL_LIB_DIR})

install(FILES roundel_torch_hook.pth DESTINATION .)
