"""Triton kernels that run the experts' blocks for a policy. The modules of this package need Triton to be imported."""
