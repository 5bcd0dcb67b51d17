# mpi/ and verbs/ are modules. Only the files that load and start them belong to the core.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/transports/(mpi|verbs)/[^/]*$")
roundel_layer(transports BELOW control SOURCES
  ${sources} mpi/choice.cc mpi/libraries.cc mpi/startup.cc verbs/startup.cc)

if(ROUNDEL_MPI)
  add_subdirectory(mpi)
endif()
if(ROUNDEL_VERBS)
  add_subdirectory(verbs)
endif()
target_compile_definitions(roundel_transports PRIVATE
  ROUNDEL_OPEN_MPI_FOLDER="${ROUNDEL_OPEN_MPI_FOLDER}" ROUNDEL_MPICH_FOLDER="${ROUNDEL_MPICH_FOLDER}")
