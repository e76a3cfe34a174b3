"""How a policy runs the sampler quickly: what it works out only once, CUDA graphs, and FP8."""
