"""Trains a small network of your own on wamkit's shards: python examples/own_loop.py SHARDS"""

import sys

import torch
from torch.utils.data import DataLoader

import wamkit

dataset = wamkit.Dataset(sys.argv[1])
statistics = dataset.action_statistics
mean = torch.tensor(statistics.mean)
std = torch.tensor(statistics.std).clamp(min=1e-3)

# It predicts the next action from the current frame's latents.
network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(dataset.inputs.action_dim))
network(dataset[0]["latents"][None, :, 0].float())
optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)

# A stream reads whole shards. `DataLoader(dataset, shuffle=True)` would read the same windows one by one.
stream = dataset.stream(shuffle=True)
for epoch in range(3):
    stream.set_epoch(epoch)
    losses = []
    for batch in DataLoader(stream, batch_size=32):
        error = network(batch["latents"][:, :, 0].float()) - (batch["actions"][:, 0] - mean) / std
        loss = (error.square().mean(1) * batch["has_actions"]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
