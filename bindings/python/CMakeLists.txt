find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_path(ROUNDEL_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  native/errors.cc native/fast_allreduce.cc native/module.cc native/operations.cc native/tensors.cc)
target_include_directories(_core SYSTEM PRIVATE ${ROUNDEL_DLPACK_INCLUDE_DIR})
target_link_libraries(_core PRIVATE roundel)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib UNITY_BUILD ON)
install(TARGETS _core DESTINATION roundel)
