"""The network, its loss and its sampler, in plain PyTorch.

Start at network.py, which joins the two experts of experts.py. Both are stacks of the block in block.py. loss.py trains
them and sampler.py acts with them. batch.py explains the letters in which shapes are written.
"""
