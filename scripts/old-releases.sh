# Tests on the oldest releases of the frameworks, each in an environment of its own under build/.
# `dev` sources it.

# Takes the name of a dependency group, which is also that of its environment.
need_old_release() {
  local prefix=$PWD/build/$1
  .venv/bin/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))' ||
    die "the old releases need Python 3.10 or 3.11; remove .venv, and name one in PYTHON"
  [[ -x $prefix/bin/pip ]] || .venv/bin/python -m venv "$prefix"
  install_group "$prefix" "$1"
  copy_roundel_into "$prefix"
}

# Takes an environment's absolute path. The files come from .venv, so that nothing is built against
# another release of a framework.
copy_roundel_into() {
  local prefix=$1 from to script
  from=$(echo .venv/lib/python3*/site-packages)
  to=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  rm -rf "$to"/*roundel* "$to"/*horovod*
  find "$from" -maxdepth 1 \( -name '*roundel*' -o -name '*horovod*' \) -exec cp -r {} "$to" \;
  for script in horovodrun roundel roundel-bench; do
    [[ -f .venv/bin/$script ]] || continue
    sed "1s|.*|#!$prefix/bin/python|" .venv/bin/$script >"$prefix/bin/$script"
    chmod +x "$prefix/bin/$script"
  done
}

# Takes a dependency group, and pytest's arguments.
test_on_old_release() {
  need_old_release "$1"
  PATH=$PWD/build/$1/bin:$PATH pytest "${@:2}"
}

# Without arguments, it runs every test file that mentions PyTorch.
test_on_old_torch() {
  local arguments=("$@")
  (($#)) || mapfile -t arguments < <(
    grep -rl --include='test_*.py' --exclude-dir=gpu --exclude-dir=frameworks torch tests/python
  )
  test_on_old_release old-torch "${arguments[@]}"
}

# 2.15 is the oldest release, and 2.19 the oldest whose XLA can call Roundel.
test_on_old_tensorflow() {
  local group arguments=("$@")
  (($#)) || arguments=(tests/python/frameworks/test_tensorflow_*.py)
  for group in old-tensorflow-2.15 old-tensorflow-2.19; do
    test_on_old_release $group "${arguments[@]}"
    (($#)) || test_on_old_release $group tests/python/frameworks/test_keras_*.py -k tf_keras
  done
}

test_on_old_jax() {
  (($#)) || set -- tests/python/frameworks/test_jax_*.py
  test_on_old_release old-jax "$@"
}

find_python_312() {
  local candidate
  for candidate in ${PYTHON:-} python3.12 "$(pyenv prefix 3.12 2>/dev/null)/bin/python3" python3; do
    "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo "$candidate" && return
  done
  need_conda_packages build/python python=3.12
  echo "$PWD/build/python/bin/python3"
}

# The newest JAX needs a later Python than the old releases can use, and so a build of its own.
test_on_new_jax() {
  local prefix=build/new-jax
  (($#)) || set -- tests/python/frameworks/test_jax_*.py
  [[ -x $prefix/bin/pip ]] || "$(find_python_312)" -m venv $prefix
  install_group $prefix new-jax
  $prefix/bin/pip install -q --no-build-isolation --no-deps -e . -Cbuild-dir=$prefix/cmake \
    -Ccmake.define.ROUNDEL_CUDA=OFF
  PATH=$PWD/$prefix/bin:$PATH pytest "$@"
}
