# The quick linters of `./dev lint`. They use the tools that it installs, so their versions match CI.
repos:
  - repo: local
    hooks:
      - id: clang-format
        name: clang-format
        entry: clang-format-22 -i
        language: system
        files: \.(c|cc|cu|h)$
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
