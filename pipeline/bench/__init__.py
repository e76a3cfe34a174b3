"""The speed benchmarks of `wam bench`.

Each is a module with `add_arguments(parser)`, and with `run(args)`, which returns its figures as a dict.
"""

SPEED_BENCHMARKS = ("counts", "step", "chunk", "accuracy", "prepare", "loader", "checkpoint", "export", "server")
