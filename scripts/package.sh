# Builds the self-contained wheel and the GPU bundle. `dev` sources it.

# The stable ABI that nanobind can use begins with Python 3.12.
find_python_312() {
  local candidate
  for candidate in ${PYTHON:-} python3.12 "$(pyenv prefix 3.12 2>/dev/null)/bin/python3" python3; do
    "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo "$candidate" && return
  done
  command -v micromamba >/dev/null || die "the wheel is built with Python 3.12 or later; name one in PYTHON"
  [[ -d build/python ]] || micromamba create -qy -p "$PWD/build/python" -c conda-forge python=3.12 >&2
  echo "$PWD/build/python/bin/python3"
}

use_cuda_12() {
  local prefix=$PWD/build/cuda12
  command -v micromamba >/dev/null || die "--cuda 12 gets its compiler with micromamba, which is missing"
  [[ -x $prefix/bin/nvcc ]] || micromamba create -qy -p "$prefix" -c conda-forge \
    cuda-version=12.9 cuda-nvcc-impl cuda-cudart-static nccl
  export CUDACXX=$prefix/bin/nvcc CUDAHOSTCXX=${CXX:-/usr/bin/g++} NCCL_HOME=$prefix
}

build_wheel() {
  local work=build/wheel tools=$PWD/build/wheel-tools/bin python
  case "$*" in
    "") ;;
    "--cuda 12")
      use_cuda_12
      work=build/wheel-cuda12
      ;;
    *) die "the only option is --cuda 12" ;;
  esac
  need_packages "${BUILD_PACKAGES[@]}" "${RUN_PACKAGES[@]}" "${MPICH_PACKAGES[@]}"
  python=$(find_python_312)
  [[ -x $tools/pip ]] || "$python" -m venv "${tools%/bin}"
  install_group "${tools%/bin}" wheel
  rm -rf "$work/raw" dist/roundel-*.whl
  "$tools/pip" wheel -q --no-build-isolation --no-deps -w "$work/raw" -Cbuild-dir="$work" .
  [[ -f $work/lib/libroundel_cuda.so ]] ||
    die "the wheel would lack its CUDA module: install nvcc and nccl.h and delete $work, or pass --cuda 12"
  # The other libraries are copied in. These must match the machine's mpirun and RDMA drivers.
  PATH=$tools:$PATH auditwheel repair --exclude 'libmpi*' --exclude 'libibverbs*' \
    -w dist "$work"/raw/*.whl 2>"$work/repair.log" ||
    die "$(cat "$work/repair.log")"
  du -h dist/roundel-*.whl
}

build_gpu_bundle() {
  build_wheel "$@"
  local bundle=build/roundel-gpu-bundle
  rm -rf "$bundle"
  mkdir -p "$bundle/tests"
  build/wheel-tools/bin/pip install -q --no-compile --target "$bundle/site" dist/roundel-*.whl hypothesis
  build/wheel-tools/bin/pip install -q --no-compile --target "$bundle/site" --no-deps pytest-timeout
  cp -r tests/python tests/testbed "$bundle/tests"
  cp -r docs examples pyproject.toml LICENSE "$bundle"
  cp -r benchmarks "$bundle"
  cp scripts/check-bundle "$bundle/check"
  tar -C build --exclude __pycache__ -czf dist/roundel-gpu-bundle.tar.gz "${bundle#build/}"
  du -h dist/roundel-gpu-bundle.tar.gz
}
