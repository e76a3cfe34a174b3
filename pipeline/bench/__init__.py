"""Benchmarks. Each is a module with `add_arguments(parser)` and `run(args)`, which returns its figures as a dict."""

SPEED_BENCHMARKS = ("counts", "step", "chunk", "accuracy", "prepare", "loader", "checkpoint", "export", "server")
