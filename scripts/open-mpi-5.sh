# Runs the launcher and the MPI module on Open MPI 5. `dev` sources it.

# OPEN_MPI_5 names an installation made before.
need_open_mpi_5() {
  export OPEN_MPI_5=${OPEN_MPI_5:-$PWD/build/open-mpi-5}
  [[ ! -x $OPEN_MPI_5/bin/mpirun ]] || return 0
  command -v micromamba >/dev/null ||
    die "install micromamba, or set OPEN_MPI_5 to the prefix of an Open MPI 5"
  echo "dev: installing Open MPI 5 into $OPEN_MPI_5"
  micromamba create -qy -p "$OPEN_MPI_5" -c conda-forge 'openmpi=5'
}

# Release 5 keeps the ABI of release 4, so the module that is built loads either library.
test_on_open_mpi_5() (
  need_open_mpi_5
  # ssh refuses any OpenSSL but the system's.
  local library=$PWD/build/open-mpi-5-library
  rm -rf "$library"
  cp -rs "$OPEN_MPI_5/lib" "$library"
  rm -f "$library"/lib{crypto,ssl}.*
  export PATH=$OPEN_MPI_5/bin:$PATH LD_LIBRARY_PATH=$library${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  # Or the tests would pass on the system's MPI, or be skipped.
  [[ $(roundel info) == *"Open MPI v5."* ]] || die "Roundel's MPI module does not load Open MPI 5"
  pytest --numprocesses 2 --dist loadgroup -k "not mpich and not no-mpi" "$@" \
    tests/python/launcher/test_{launcher,launcher_exactness,launcher_hosts,launcher_network}.py \
    tests/python/launcher/test_{job_control,job_end,job_leftovers}.py \
    tests/python/transports/test_{mpi_programs,transports}.py
)
