# Installs what is missing: system packages through apt, Python's into .venv. `dev` sources it.

BUILD_PACKAGES=(g++ cmake ninja-build pkg-config libfmt-dev libspdlog-dev libhwy-dev libhwloc-dev
  libdlpack-dev libcli11-dev libsodium-dev nlohmann-json3-dev)
RUN_PACKAGES=(python3-dev python3-venv libopenmpi-dev openmpi-bin libibverbs-dev)
RDMA_VM_PACKAGES=(qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers)
# Debian keeps Open MPI as the default mpirun and mpicc.
MPICH_PACKAGES=(mpich libmpich-dev)

die() {
  echo "dev: $*" >&2
  exit 1
}

need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "dev: there is no apt here. Install your system's equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "dev: installing ${missing[*]}"
  # Another ./dev may be installing too, and apt would not wait for it.
  as_root=(flock scripts/setup.sh "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null
}

# The test hosts run sshds of their own. A machine that had no ssh server must not get one.
need_test_hosts() {
  ((EUID == 0)) || return 0
  if command -v apt-get >/dev/null && [[ ! -x /usr/sbin/sshd ]]; then
    mkdir -p /etc/ssh
    echo "Roundel's tests installed sshd. Delete this file to let the system's sshd start." \
      >/etc/ssh/sshd_not_to_be_run
    echo "dev: /etc/ssh/sshd_not_to_be_run keeps the system's sshd off"
  fi
  need_packages iproute2 openssh-client openssh-server
}

# Takes a folder, and unpacks the named Debian packages into its `root`, with the dependencies that
# the system lacks. They are not installed, so that no daemon starts.
need_unpacked() {
  [[ ! -d $1/root ]] || return 0
  local package as_root=()
  ((EUID == 0)) || as_root=(sudo)
  mkdir -p "$1/debs/partial"
  flock scripts/setup.sh "${as_root[@]}" apt-get update -qq
  apt-get install -qqy --download-only --reinstall --no-install-recommends -o Debug::NoLocking=1 \
    -o Dir::Cache::archives="$PWD/$1/debs" "${@:2}" >/dev/null
  for package in "$1"/debs/*.deb; do dpkg --extract "$package" "$1/unpacking"; done
  mv "$1/unpacking" "$1/root"
}

need_prometheus() {
  ! command -v apt-get >/dev/null || need_unpacked build/prometheus prometheus
}

# tests/testbed/slurm runs that Slurm.
need_clusters() {
  ((EUID == 0)) || die "the test cluster needs root"
  need_unpacked build/slurm slurmctld slurmd slurm-client munge
  [[ -x build/impi/bin/mpiexec ]] || pip install -q --prefix build/impi impi-rt
}

# Takes a folder, and installs the named packages of conda-forge there, unless it has just those.
need_conda_packages() {
  [[ $(cat "$1/packages.stamp" 2>/dev/null) != "${*:2}" ]] || return 0
  command -v micromamba >/dev/null || die "install micromamba, which this needs to fetch ${*:2}"
  echo "dev: installing ${*:2}" >&2
  rm -rf "$1"
  micromamba create -qy -p "$(realpath -m "$1")" --override-channels -c conda-forge "${@:2}" >&2
  echo "${*:2}" >"$1/packages.stamp"
}

# Takes a virtual environment's folder, and a dependency group of pyproject.toml. A stamp saves
# asking pip again while that file is unchanged.
install_group() {
  local stamp=$1/$2.stamp
  cmp -s pyproject.toml "$stamp" && return
  echo "dev: installing the dependency group $2 into $1"
  "$1/bin/pip" install -q 'pip>=25.1'
  "$1/bin/pip" install -q --no-compile --group "$2"
  cp pyproject.toml "$stamp"
}

# Takes a dependency group. Most include PyTorch, which is a download of a few gigabytes.
need_requirements() {
  [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
  export PATH=$PWD/.venv/bin:$PATH
  # Modules are compiled at their first import. Uncached, that would cost every rank seconds.
  unset PYTHONDONTWRITEBYTECODE
  install_group .venv "$1"
}

# Builds into build/release and installs into .venv, so that edits to Python take effect at once.
build() {
  echo "dev: building"
  # One architecture builds quickly. The PTX of sm_75 runs on every later GPU.
  local architecture=75
  if nvidia-smi -L >/dev/null 2>&1; then architecture=native; fi
  pip install -q --no-build-isolation --no-deps -e . -Cbuild-dir=build/release \
    -Ccmake.define.CMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-$architecture}" "$@"
  pip install -q --no-build-isolation --no-deps -e bindings/horovod
}
