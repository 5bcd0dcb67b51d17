# A module links to no MPI. The core first loads the one that the launcher or the program uses.
# Takes the module's name, and the include folders and libraries of the MPI that it is built with.
function(roundel_mpi_module name includes libraries)
  roundel_module(${name} transports messages.cc module.cc mpi_fabric.cc session.cc streams.cc)
  target_include_directories(roundel_${name} SYSTEM PRIVATE ${includes})
  target_compile_definitions(roundel_${name} PRIVATE
    MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX roundel_mpi_module=roundel_${name}_module)
  list(GET libraries 0 library)
  cmake_path(GET library PARENT_PATH folder)
  set(${name}_folder ${folder} PARENT_SCOPE)
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI GLOBAL COMPONENTS CXX)
if(MPI_CXX_FOUND)
  include(CheckCXXSymbolExists)
  set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_CXX)
  check_cxx_symbol_exists(MPICH_NUMVERSION mpi.h ROUNDEL_DEFAULT_MPI_IS_MPICH)
  get_target_property(includes MPI::MPI_CXX INTERFACE_INCLUDE_DIRECTORIES)
endif()

if(ROUNDEL_DEFAULT_MPI_IS_MPICH)
  roundel_mpi_module(mpich "${includes}" "${MPI_CXX_LIBRARIES}")
else()
  if(MPI_CXX_FOUND)
    roundel_mpi_module(mpi "${includes}" "${MPI_CXX_LIBRARIES}")
  endif()
  pkg_check_modules(mpich QUIET mpich)
  if(mpich_LINK_LIBRARIES)
    roundel_mpi_module(mpich "${mpich_INCLUDE_DIRS}" "${mpich_LINK_LIBRARIES}")
  endif()
endif()

# Where the core looks for each library after LD_LIBRARY_PATH.
if(ROUNDEL_PORTABLE)
  # Those of Red Hat and Debian. The dynamic linker itself finds Debian's Open MPI.
  set(mpi_folder /usr/lib64/openmpi/lib)
  set(mpich_folder /usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu:/usr/lib64/mpich/lib)
endif()
set(ROUNDEL_OPEN_MPI_FOLDER ${mpi_folder} PARENT_SCOPE)
set(ROUNDEL_MPICH_FOLDER ${mpich_folder} PARENT_SCOPE)
