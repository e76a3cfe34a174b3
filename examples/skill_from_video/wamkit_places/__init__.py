"""A source format and a benchmark in which some tasks are shown only as video."""
