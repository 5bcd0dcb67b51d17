roundel_layer(transports BELOW base SOURCES
  launch.cc local_group.cc local_socket.cc socket_io.cc nics.cc topology.cc transport.cc
  binding.cc cpus.cc hardware.cc local_buffer.cc
  admission.cc greeting.cc secret.cc star.cc tcp/dialer.cc tcp/rendezvous.cc
  venue.cc mpi/choice.cc mpi/libraries.cc
  shm/lifeline.cc shm/machine.cc shm/pulse.cc shm/shm_board.cc shm/shm_channel.cc
  gossip.cc launcher_line.cc membership.cc
  agreement.cc interconnect.cc stream_channel.cc verbs_startup.cc waker.cc watch.cc
  tcp/conversation.cc tcp/directory.cc tcp/interfaces.cc tcp/reactor.cc tcp/striped_stream.cc
  tcp/switchboard.cc tcp/tcp_fabric.cc tcp/tcp_network.cc
  tcp/address.cc tcp/socket.cc)
target_link_libraries(roundel_transports PRIVATE PkgConfig::hwloc)

if(ROUNDEL_MPI)
  add_subdirectory(mpi)
endif()
if(ROUNDEL_VERBS)
  add_subdirectory(verbs)
endif()
target_compile_definitions(roundel_transports PRIVATE ROUNDEL_MPICH_FOLDER="${ROUNDEL_MPICH_FOLDER}")
