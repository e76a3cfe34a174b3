"""Runs `wam` with these arguments, without DeepSpeed's checks of values, which the stand-in does not hold."""

import sys

if __name__ == "__main__":
    from training import without_values

    from wamkit.launchers.cli import main

    with without_values():
        sys.exit(main(sys.argv[1:]))
