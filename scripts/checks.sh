# The linters, and the C++ tests under sanitizers. `dev` sources it.

lint() {
  need_packages clang-format-22 clang-tidy-22
  local sources
  mapfile -t sources < <(git ls-files '*.c' '*.cc' '*.cu' '*.h')
  clang-format-22 --dry-run --Werror "${sources[@]}"
  ruff check
  ruff format --check
  mypy
  lint-imports
  mkdocs build
  lint_deployment
  python scripts/tidy.py build/release
}

# The Dockerfile, the batch script and the release workflow, whose commands actionlint gives to
# shellcheck.
lint_deployment() {
  hadolint deploy/docker/Dockerfile
  if ! command -v micromamba >/dev/null; then
    echo "dev: skipping actionlint and shellcheck, since there is no micromamba to fetch them" >&2
    return
  fi
  local tools=build/actionlint
  need_conda_packages $tools actionlint=1.7.12 shellcheck
  $tools/bin/actionlint -shellcheck $tools/bin/shellcheck .github/workflows/*.yml
  $tools/bin/shellcheck deploy/slurm/train.sbatch
}

# The C++ test programs that run under the sanitizers.
read -ra suites <<<"${SANITIZED_SUITES:-core gpu}"

# Takes a preset of CMakePresets.json, and then any targets besides the tests.
build_with_sanitizer() {
  cmake --preset "$1" --log-level=WARNING
  cmake --build "build/$1" --parallel "$(nproc)" --target "${suites[@]/#/test_}" "${@:2}"
}

build_with_sanitizers() {
  need_packages "${BUILD_PACKAGES[@]}" catch2 clang-22 libclang-rt-22-dev
  build_with_sanitizer asan fuzz_decoders
  build_with_sanitizer tsan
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
