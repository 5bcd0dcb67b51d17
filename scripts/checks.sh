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

# The folders of tests/cpp that run under the sanitizers.
read -ra suites <<<"${SANITIZED_SUITES:-core gpu}"

# By Clang and unoptimised, since these tests take far longer to compile than to run.
build_with_sanitizer() {
  local folder=build/$1
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_CXX_FLAGS="-O0 -gline-tables-only -Wno-deprecated-declarations" \
    -DROUNDEL_SANITIZE="$2" -DROUNDEL_TESTS=ON -DROUNDEL_BENCHMARKS=OFF -DROUNDEL_CUDA=OFF -DROUNDEL_MPI=OFF -DROUNDEL_VERBS=OFF
  cmake --build "$folder" --parallel "$(nproc)" --target "${suites[@]/#/test_}" "${@:3}"
}

build_with_sanitizers() {
  need_packages "${BUILD_PACKAGES[@]}" catch2 clang-22 libclang-rt-22-dev
  build_with_sanitizer asan address,undefined fuzz_decoders
  build_with_sanitizer tsan thread
}

# Side by side, since they mostly wait.
test_under_sanitizers() {
  local names=${suites[*]}
  printf '%s\n' build/asan build/tsan |
    xargs -P 2 -n 1 ctest --output-on-failure --parallel 2 --tests-regex "${names// /|}" --test-dir
}

# Takes the seconds for each fuzzer, and then more of libFuzzer's flags. build/fuzz keeps the inputs
# that reach new code, and any that crashes.
fuzz() {
  local flags=(-max_total_time="$1" -artifact_prefix=build/fuzz/ -malloc_limit_mb=256 -timeout=60
    -verbosity=0 -print_final_stats=1 "${@:2}")
  mkdir -p build/fuzz/decoders
  build/asan/bin/fuzz_decoders "${flags[@]}" build/fuzz/decoders
  python tests/fuzz/launcher_messages.py "${flags[@]}"
}
