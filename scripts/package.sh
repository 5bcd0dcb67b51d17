# Builds the wheels, the sdist and the GPU bundle, and tests them. `dev` sources it.

# The last one's wheel uses the stable ABI, and so serves every later Python. For nanobind, that
# ABI begins with 3.12.
WHEEL_PYTHONS=(3.10 3.11 3.12)
NEWEST_PYTHON=3.14
WHEEL_TOOLS=$MANYLINUX/python-3.12/bin
# pip takes those Pythons for the system's, and would warn root against installing there.
export PIP_ROOT_USER_ACTION=ignore

# Takes a version, and a dependency group to install for it, if any.
need_wheel_python() {
  need_conda_packages "$MANYLINUX/python-$1" "python=$1" pip
  (($# == 1)) || install_group "$MANYLINUX/python-$1" "$2"
}

# Takes the options of `./dev wheel`, and sets `cuda` and `pythons`.
parse_wheel_options() {
  cuda=13 pythons=("${WHEEL_PYTHONS[@]}")
  while (($#)); do
    case "$1 ${2:-}" in
      "--cuda 12" | "--cuda 13") cuda=$2 ;;
      "--python 3.1"[012]) pythons=("$2") ;;
      *) die "the options are --cuda 12 or 13, and --python 3.10, 3.11 or 3.12 (also for later ones)" ;;
    esac
    shift 2
  done
}

# Takes a Python's version, and the folder for its wheel.
build_one_wheel() {
  local work=$MANYLINUX/work log=$MANYLINUX/work/build.log
  echo "dev: building the wheel for Python $1"
  need_wheel_python "$1" build
  rm -rf "$work/cmake" "$work/raw"
  "$MANYLINUX/python-$1/bin/pip" wheel -v --no-build-isolation --no-deps -w "$work/raw" "$work/source" \
    -Cbuild-dir="$work/cmake" -Ccmake.define.ROUNDEL_PORTABLE=ON \
    -Ccmake.define.ROUNDEL_LICENSES="$work/licenses" >"$log" 2>&1 || die_with_log "$log"
  local module
  for module in cuda mpi mpich verbs; do
    [[ -f $work/cmake/lib/libroundel_$module.so ]] ||
      die "the wheel lacks its $module module; CMake says why near the start of $log"
  done
  # There is nothing to copy in, so this only checks the wheel and tags it.
  PATH=$WHEEL_TOOLS:$PATH auditwheel repair --plat manylinux_2_28_x86_64 --only-plat -w "$2" \
    "$work"/raw/*.whl 2>"$work/repair.log" || die "$(cat "$work/repair.log")"
}

# Takes the folder to fill, and options. The wheels are made from the sdist, which proves that it is
# complete. The folder's earlier files stay until all new ones are ready, and never mix with them.
build_wheels() (
  local cuda pythons python out=$1 work=$MANYLINUX/work
  parse_wheel_options "${@:2}"
  [[ $(uname -m) == x86_64 ]] || die "the wheels are built only for x86-64; use 'pip install .' here"
  [[ $PWD != *[[:space:]]* ]] ||
    die "the wheel's libraries cannot be built in a folder whose path has a space; move the checkout"
  need_wheel_python 3.12 wheel
  rm -rf "$work"
  mkdir -p "$work/source" "$out"
  "$WHEEL_TOOLS/python" -m build -q --no-isolation --sdist --outdir "$work/ready" .
  "$WHEEL_TOOLS/pip" wheel -q --no-build-isolation --no-deps -w "$work/ready" bindings/horovod
  tar -C "$work/source" --strip-components 1 -xf "$work"/ready/roundel-[0-9]*.tar.gz

  use_manylinux "$cuda"
  collect_licenses "$work/licenses" "$cuda"
  for python in "${pythons[@]}"; do build_one_wheel "$python" "$work/ready"; done
  rm -f "$out"/{horovod,roundel}-[0-9]*
  mv "$work"/ready/* "$out"
  du -h "$out"/{horovod,roundel}-[0-9]*
)

# Takes a Python's version.
has_wheel_for() {
  local tag=cp${1/./}
  ((${1#3.} < 12)) || tag=cp312
  compgen -G "dist/roundel-*-$tag-*.whl" >/dev/null
}

# The tests themselves run on .venv's Python, or on the one that will make it.
require_wheel_for_venv() {
  local version python=.venv/bin/python
  [[ -x $python ]] || python=${PYTHON:-python3}
  version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  has_wheel_for "$version" ||
    die "the tests run on Python $version, and dist/ has no wheel for it; run ./dev wheel first"
}

# Tests what is in dist/. The tests run from an environment that has the wheel, and that sees the
# packages of .venv behind it, so that PyTorch need not be installed twice.
test_wheels() {
  local python pythons=() prefix=$MANYLINUX/test-environment
  need_packages bubblewrap busybox-static
  need_conda_packages "$MANYLINUX/sysroot" sysroot_linux-64=2.28
  need_conda_packages "$MANYLINUX/oldest-runtime" "${OLDEST_RUNTIME[@]}"
  for python in "${WHEEL_PYTHONS[@]}" "$NEWEST_PYTHON"; do
    if has_wheel_for "$python"; then
      pythons+=("$python")
      need_wheel_python "$python"
    else
      echo "dev: skipping Python $python, since dist/ has no wheel for it" >&2
    fi
  done
  need_wheel_python 3.12 wheel

  .venv/bin/python -m venv --clear "$prefix"
  "$prefix/bin/pip" install -q --no-index --no-deps --only-binary :all: --find-links dist roundel horovod
  realpath .venv/lib/python3*/site-packages >"$(echo "$prefix"/lib/python3*/site-packages)/venv.pth"
  (($#)) || set -- tests/wheels tests/python/bindings/test_installed_package.py
  PATH=$prefix/bin:$PATH WHEEL_PYTHONS="${pythons[*]}" python -m pytest "$@"
}

build_gpu_bundle() {
  local bundle=build/roundel-gpu-bundle wheels=build/gpu-bundle-wheels
  build_wheels "$wheels" "$@" --python 3.12
  rm -rf "$bundle"
  mkdir -p "$bundle/tests" dist
  "$WHEEL_TOOLS/pip" install -q --no-compile --target "$bundle/site" "$wheels"/roundel-*.whl hypothesis
  "$WHEEL_TOOLS/pip" install -q --no-compile --target "$bundle/site" --no-deps pytest-timeout
  cp -r tests/python tests/testbed "$bundle/tests"
  cp -r docs examples pyproject.toml LICENSE "$bundle"
  cp -r benchmarks "$bundle"
  cp scripts/check-bundle "$bundle/check"
  tar -C build --exclude __pycache__ -czf dist/roundel-gpu-bundle.tar.gz "${bundle#build/}"
  du -h dist/roundel-gpu-bundle.tar.gz
}
