"""One module for each command. Each parses its arguments, calls a workflow, and prints the result.

They import their workflows inside `run`, so that `--help` and a mistyped setting are answered at once.
"""
