"""The device that a model runs on, the compile cache, and estimates of what a run needs."""
