file(GLOB sources CONFIGURE_DEPENDS
  *.cc connect/*.cc hardware/*.cc liveness/*.cc meeting/*.cc shm/*.cc tcp/*.cc)
roundel_layer(transports BELOW base SOURCES ${sources} mpi/choice.cc mpi/libraries.cc verbs/startup.cc)
target_link_libraries(roundel_transports PRIVATE PkgConfig::hwloc PkgConfig::sodium)

if(ROUNDEL_MPI)
  add_subdirectory(mpi)
endif()
if(ROUNDEL_VERBS)
  add_subdirectory(verbs)
endif()
target_compile_definitions(roundel_transports PRIVATE ROUNDEL_MPICH_FOLDER="${ROUNDEL_MPICH_FOLDER}")
