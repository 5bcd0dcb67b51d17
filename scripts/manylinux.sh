# Sets up the compiler and the libraries for manylinux_2_28 wheels. `dev` sources it.

MANYLINUX=$PWD/build/manylinux

# The compiler targets glibc 2.28. MPI and rdma-core are here for their headers.
TOOLCHAIN=(gxx_impl_linux-64=12 sysroot_linux-64=2.28 ccache cli11=2.3 dlpack=0.8
  nlohmann_json=3.11 openmpi=4.1 rdma-core=53)
# The newest libstdc++ that manylinux_2_28 lets a wheel require.
OLDEST_RUNTIME=(libstdcxx-ng=7.5 libgcc-ng=7.5)
# conda-forge has these only as shared libraries, whose symbols would clash with a program's own
# copies. So they are built from the system's source packages, and linked statically.
STATIC_PACKAGES=(libfmt-dev libspdlog-dev libhwy-dev libhwloc-dev libsodium-dev)

# Takes the major version of CUDA. It exports much, so call it in a subshell.
use_manylinux() {
  need_packages autoconf automake cmake dpkg-dev libtool make ninja-build pkg-config
  local toolchain=$MANYLINUX/toolchain cuda=$MANYLINUX/cuda-$1 static=$MANYLINUX/static
  local -A cuda_release=([12]=12.9 [13]=13.0)
  need_conda_packages "$toolchain" "${TOOLCHAIN[@]}"
  need_conda_packages "$MANYLINUX/oldest-runtime" "${OLDEST_RUNTIME[@]}"
  need_conda_packages "$MANYLINUX/mpich" mpich=4.0
  need_conda_packages "$cuda" "cuda-version=${cuda_release[$1]}" cuda-nvcc-impl cuda-cudart-static nccl
  keep_licenses "$toolchain" cli11 dlpack nlohmann_json rdma-core
  keep_licenses "$cuda" cuda-cudart

  export CC=$toolchain/bin/x86_64-conda-linux-gnu-gcc CXX=$toolchain/bin/x86_64-conda-linux-gnu-g++
  # conda-forge's compiler would write its own folder into every library's search path.
  sed -i "s|-rpath $toolchain/lib||" "$("$CC" -print-file-name=specs)"
  unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CPATH LIBRARY_PATH PKG_CONFIG_PATH
  export CMAKE_GENERATOR=Ninja CMAKE_PREFIX_PATH=$static:$toolchain
  export PKG_CONFIG_LIBDIR=$static/lib/pkgconfig:$toolchain/lib/pkgconfig:$MANYLINUX/mpich/lib/pkgconfig
  need_static_libraries "$static"

  export CUDACXX=$cuda/bin/nvcc CUDAHOSTCXX=$CXX NCCL_HOME=$cuda MPI_HOME=$toolchain
  # CMake first asks nvcc where CUDA is, without naming a compiler. The system may have no g++.
  export NVCC_CCBIN=$CXX
  # Each wheel is built afresh, and the cache spares all but the first from compiling the core.
  export CCACHE_DIR=$MANYLINUX/ccache CMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=$toolchain/bin/ccache
  use_oldest_libstdcxx
  local archives=libstdc++_nonshared.a:libfmt.a:libspdlog.a:libhwy.a:libhwloc.a:libsodium.a
  export LDFLAGS="$LDFLAGS -Wl,--exclude-libs,$archives -Wl,--gc-sections -Wl,--as-needed"
}

# A process must have one C++ runtime, or exceptions and streams break between libraries. So the
# wheel uses the system's libstdc++ for all that the oldest one has, and carries only what is newer,
# such as std::filesystem. The compilers in PyPA's manylinux images link in the same way.
use_oldest_libstdcxx() {
  local link=$MANYLINUX/link archive=$MANYLINUX/link/libstdc++_nonshared.a
  mkdir -p "$link"
  cp "$("$CXX" -print-file-name=libstdc++.a)" "$archive"
  # Under this name, it replaces that member of the archive.
  "$CXX" -O2 -fPIC -c scripts/manylinux_terminate.cc -o "$link/eh_terminate.o"
  "$CC-ar" rs "$archive" "$link/eh_terminate.o"
  echo "INPUT($MANYLINUX/oldest-runtime/lib/libstdc++.so.6 $archive)" >"$link/libstdc++.so"
  LDFLAGS=-L$link
}

# Takes a folder, and unpacks the sources of the named Debian packages into it. The system's own
# list of apt sources stays as it is.
fetch_sources() (
  mkdir -p "$1/apt/lists/partial"
  cd "$1"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt/cache")
  # shellcheck disable=SC2016 # apt expands these.
  apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Identifier: Packages' \
    "Origin: $(. /etc/os-release && echo "${NAME%% *}")" | uniq >apt/sources.list
  [[ -s apt/sources.list ]] || die "apt knows no packages; run apt-get update"
  "${apt[@]}" update
  "${apt[@]}" source "${@:2}"
)

# Each takes the prefix to install into, a source folder, and options.
install_with_cmake() {
  cmake -S "$2" -B "$2/out" -DCMAKE_BUILD_TYPE=Release -DCMAKE_POSITION_INDEPENDENT_CODE=ON \
    -DCMAKE_INSTALL_PREFIX="$1" -DCMAKE_INSTALL_LIBDIR=lib -DBUILD_SHARED_LIBS=OFF "${@:3}"
  cmake --build "$2/out" --target install
}
install_with_autotools() (
  cd "$2"
  [[ -x configure ]] || autoreconf --install
  # hwloc reads files under localstatedir at run time, so that must not be in the build's folder.
  ./configure --prefix="$1" --localstatedir=/var --enable-static --disable-shared --with-pic \
    --disable-dependency-tracking CFLAGS=-O2 "${@:3}"
  make -j "$(nproc)" install
)

build_static_libraries() {
  local prefix=$1 sources=$1/sources
  fetch_sources "$sources" "${STATIC_PACKAGES[@]}"
  install_with_cmake "$prefix" "$sources"/fmtlib-*/ -DFMT_DOC=OFF -DFMT_TEST=OFF
  install_with_cmake "$prefix" "$sources"/spdlog-*/ -DSPDLOG_FMT_EXTERNAL=ON -DSPDLOG_BUILD_EXAMPLE=OFF
  install_with_cmake "$prefix" "$sources"/highway-*/ -DHWY_ENABLE_{CONTRIB,EXAMPLES,TESTS}=OFF
  install_with_autotools "$prefix" "$sources"/libsodium-*/
  # Roundel needs only what hwloc reads from /sys. --disable-pci would also hide the NICs there.
  install_with_autotools "$prefix" "$sources"/hwloc-*/ \
    --disable-{cairo,cuda,gl,levelzero,libudev,libxml2,nvml,opencl,plugin-dlopen,readme,rsmi}
}

die_with_log() {
  tail -n 60 "$1" >&2
  die "that failed; the lines above are the end of $1"
}

need_static_libraries() {
  local recipe
  recipe=$(declare -f build_static_libraries install_with_{cmake,autotools} && echo "${TOOLCHAIN[*]}")
  [[ $(cat "$1/recipe" 2>/dev/null) != "$recipe" ]] || return 0
  echo "dev: building the wheel's static libraries; the log is $1.log"
  rm -rf "$1"
  # Not on the left of `||`, where the function would go on after a failed step.
  set +e
  (set -e && build_static_libraries "$1") >"$1.log" 2>&1
  local status=$?
  set -e
  ((status == 0)) || die_with_log "$1.log"
  echo "$recipe" >"$1/recipe"
}

# Takes a conda environment, and packages in it. Their licences are only in micromamba's cache, which
# may be cleaned before the next build, so this copies them into the environment.
keep_licenses() {
  local name source kept
  mkdir -p "$1/kept-licenses"
  for name in "${@:2}"; do
    source=$(grep -Po '"extracted_package_dir": "\K[^"]*' "$1/conda-meta/$name"-[0-9]*.json)
    kept=$1/kept-licenses/$(basename "${source%-*}")
    [[ -d $kept ]] || cp -r "$source/info/licenses" "$kept" ||
      die "micromamba's cache no longer has the licence of $name; delete $1, and build again"
  done
}

# Takes a folder, and the major version of CUDA. Copies in the licence of everything that the
# wheel contains.
collect_licenses() {
  local source name
  for source in "$MANYLINUX"/static/sources/*-*/; do
    name=$(basename "$source")
    mkdir -p "$1/$name"
    find "$source" -maxdepth 1 \( -name 'LICENSE*' -o -name 'COPYING*' \) -exec cp {} "$1/$name" \;
  done
  cp -r "$MANYLINUX"/{toolchain,"cuda-$2"}/kept-licenses/* "$1"
  local packages=$MANYLINUX/python-3.12/lib/python3.12/site-packages
  cp -r "$packages"/nanobind-*.dist-info/licenses "$1/nanobind"
  # nanobind contains this library, whose licence is the first comment of each header.
  sed '\|\*/|q' "$packages/nanobind/ext/robin_map/include/tsl/robin_map.h" >"$1/nanobind/LICENSE.robin-map"
  cp -r "$MANYLINUX/toolchain/share/licenses/libstdc++" "$1"
  cp /usr/share/common-licenses/GPL-3 "$1/libstdc++"
}
