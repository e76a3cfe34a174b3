# These use the tools in .venv, so a commit is checked by the versions that CI has. `make hooks` turns them on.
# `unsupported` is pre-commit's name for a tool that it does not install itself.
minimum_pre_commit_version: "4.4.0"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: types-and-imports
        name: mypy and import-linter
        entry: make lint
        language: unsupported
        types: [python]
        pass_filenames: false
        stages: [pre-push]
