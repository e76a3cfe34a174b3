# These use the tools in .venv, so a commit is checked by the versions that CI has. `make hooks` turns them on.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: types-and-imports
        name: mypy and import-linter
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
        stages: [pre-push]
