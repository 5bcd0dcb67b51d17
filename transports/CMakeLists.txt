roundel_layer(transports BELOW base SOURCES
  agreement.cc interconnect.cc local_socket.cc socket_io.cc stream_channel.cc topology.cc
  transport.cc waker.cc
  hardware/binding.cc hardware/cpus.cc hardware.cc local_buffer.cc hardware/nics.cc
  liveness/gossip.cc liveness/launcher_line.cc membership.cc liveness/watch.cc
  meeting/admission.cc meeting/greeting.cc launch.cc local_group.cc
  meeting/secret.cc meeting/star.cc meeting/venue.cc
  mpi/choice.cc mpi/libraries.cc
  shm/lifeline.cc shm/machine.cc shm/pulse.cc shm/shm_board.cc shm/shm_channel.cc
  tcp/address.cc tcp/conversation.cc tcp/dialer.cc tcp/directory.cc tcp/interfaces.cc
  tcp/reactor.cc tcp/rendezvous.cc tcp/socket.cc tcp/striped_stream.cc tcp/switchboard.cc
  tcp/tcp_fabric.cc tcp/tcp_network.cc
  verbs/startup.cc)
target_link_libraries(roundel_transports PRIVATE PkgConfig::hwloc)

if(ROUNDEL_MPI)
  add_subdirectory(mpi)
endif()
if(ROUNDEL_VERBS)
  add_subdirectory(verbs)
endif()
target_compile_definitions(roundel_transports PRIVATE ROUNDEL_MPICH_FOLDER="${ROUNDEL_MPICH_FOLDER}")
