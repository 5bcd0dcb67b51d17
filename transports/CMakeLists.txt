roundel_layer(transports BELOW base SOURCES
  launch.cc local_group.cc local_socket.cc messenger.cc nics.cc topology.cc transport.cc
  shm/lifeline.cc shm/machine.cc shm/shm_channel.cc)
target_link_libraries(roundel_transports PRIVATE PkgConfig::hwloc)

if(ROUNDEL_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI GLOBAL COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  roundel_module(mpi transports mpi/module.cc mpi/mpi_link.cc mpi/session.cc)
  target_link_libraries(roundel_mpi PRIVATE MPI::MPI_CXX)
  set_target_properties(roundel_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
