find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_path(ROUNDEL_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc native/*/*.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_core SYSTEM PRIVATE ${ROUNDEL_DLPACK_INCLUDE_DIR})
target_include_directories(_core PRIVATE native)
target_link_libraries(_core PRIVATE roundel)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _core DESTINATION roundel)
