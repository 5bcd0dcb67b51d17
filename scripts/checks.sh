# The linters, and the C++ tests under sanitizers. `dev` sources it.

lint() {
  need_packages clang-format-22 clang-tidy-22
  local sources
  mapfile -t sources < <(git ls-files '*.c' '*.cc' '*.cu' '*.h')
  clang-format-22 --dry-run --Werror "${sources[@]}"
  ruff check
  ruff format --check
  mypy
  python scripts/tidy.py build/release
}

test_under_sanitizer() {
  local folder=build/$1
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O1 -g1" \
    -DROUNDEL_SANITIZE="$2" -DROUNDEL_TESTS=ON -DROUNDEL_BENCHMARKS=OFF -DROUNDEL_CUDA=OFF -DROUNDEL_MPI=OFF
  cmake --build "$folder" --parallel "$(nproc)" --target test_core test_gpu
  ctest --test-dir "$folder" --output-on-failure --parallel 2
}
