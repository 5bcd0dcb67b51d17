find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(roundel_bench_common STATIC collectives/benchmark.cc collectives/options.cc collectives/workload.cc)
target_link_libraries(roundel_bench_common PUBLIC roundel_base PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
# Nothing in it is timed, and its libraries are slow to optimise.
target_compile_options(roundel_bench_common PRIVATE -O1)
set_source_files_properties(collectives/options.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(roundel-bench collectives/main.cc)
target_link_libraries(roundel-bench PRIVATE roundel roundel_bench_common)
set_target_properties(roundel-bench PROPERTIES INSTALL_RPATH $ORIGIN/${ROUNDEL_BIN_TO_LIB})
install(TARGETS roundel-bench DESTINATION ${ROUNDEL_BIN_DIR})

# against_mpi.py compiles it for each library. This target only gives clang-tidy its flags.
add_library(roundel_against_mpi OBJECT EXCLUDE_FROM_ALL collectives/against_mpi.c)
target_compile_definitions(roundel_against_mpi PRIVATE ROUNDEL)
target_include_directories(roundel_against_mpi PRIVATE ${PROJECT_SOURCE_DIR}/include)

if(TARGET MPI::MPI_CXX AND NOT ROUNDEL_PORTABLE)
  add_executable(roundel-bench-mpi collectives/mpi_main.cc)
  target_link_libraries(roundel-bench-mpi PRIVATE roundel_bench_common MPI::MPI_CXX)
  set_target_properties(roundel-bench-mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS roundel-bench-mpi DESTINATION ${ROUNDEL_BIN_DIR})
endif()

if(TARGET roundel_cuda)
  target_sources(roundel-bench PRIVATE collectives/cuda.cc ../collectives/cuda/module/nccl_library.cc)
  target_include_directories(roundel-bench SYSTEM PRIVATE ${ROUNDEL_NCCL_INCLUDE_DIR})
  target_link_libraries(roundel-bench PRIVATE roundel_collectives_headers CUDA::cudart_static)

  # It reaches below the public interface, so it lives beside the module that it loads.
  add_executable(roundel-bench-fusion fusion.cc)
  target_link_libraries(roundel-bench-fusion PRIVATE roundel_collectives)
  set_target_properties(roundel-bench-fusion PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  install(TARGETS roundel-bench-fusion DESTINATION ${ROUNDEL_LIB_DIR})
else()
  target_sources(roundel-bench PRIVATE collectives/no_cuda.cc)
endif()
