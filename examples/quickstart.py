"""Prepares the bundled demos, trains the tiny model briefly, exports it, and asks it for actions."""

import numpy as np

import wamkit

folder = "runs/quickstart"
brief = {"train.steps": 50, "validation.windows": 128}
settings = wamkit.load_settings("tiny", {"data.shards": f"{folder}/shards", "run.dir": folder, **brief})

print(wamkit.prepare("sample", f"{folder}/shards", settings).summary)
run = wamkit.train(settings)
print(run.summary)
model = wamkit.export(run.run_dir, f"{folder}/model")

policy = wamkit.Policy.from_pretrained(model)
images = {"observation.images.front": np.zeros((128, 128, 3), np.uint8)}  # Your camera's frame goes here.
actions = policy.act(images, state=[0.0, 0.6, 0.2, 1.0], instruction="open the drawer", seed=0)
print(f"The policy gives {actions.shape[0]} actions of {actions.shape[1]} values.")
