"""Training on DeepSpeed. Start reading at `loop.train`, which each rank runs."""
