"""`Engine` against a training loop that uses nothing but PyTorch."""

from contextlib import closing

import pytest
import torch
from ranks import distance, job, launch, tensors_of
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from wamkit.checkpoints import store
from wamkit.configs.load import load_settings
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table
from wamkit.pipeline.training.initial_weights import open_initial_weights
from wamkit.pipeline.training.metrics import read_metrics

STEPS, WARM_UP, BATCH = 10, 3, 8
# None is a default, so a setting that never reached the optimizer would show.
RECIPE = {"lr": 3e-3, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3, "clip": 0.25, "final_lr_share": 0.2}
LAYOUTS = {"one": (1, []), "zero-2": (2, ["parallel.zero=2"]), "zero-3": (2, ["parallel.zero=3"])}


@pytest.fixture(scope="module")
def words(small_run):
    recipe = [f"train.{name}={value}" for name, value in RECIPE.items()]
    return [*small_run, *recipe, f"train.steps={STEPS}", f"train.warmup_share={WARM_UP / STEPS}", "train.micro_batch=2"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, words):
    folder = tmp_path_factory.mktemp("optimizer")
    for processes in (1, 2):
        launch(processes, [job(folder / name, *words, *more) for name, (n, more) in LAYOUTS.items() if n == processes])
    return folder


def plain_loop(settings, spec, lr, beta1, beta2, weight_decay, clip, final_lr_share):
    """Each step's figures, and the last weights under their stored names."""
    seed, model = settings.run.seed, WorldActionModel.on_meta(spec)
    read = open_initial_weights(None, spec, seed).read
    start = {name: read(name) for name in stored_shapes(weight_table(model))}
    model = load_weights(model, start, torch.device("cpu"), torch.float32, "random").requires_grad_()
    adam = torch.optim.AdamW(model.parameters(), lr, (beta1, beta2), 1e-8, weight_decay)
    phases = [
        LinearLR(adam, 1 / WARM_UP, 1, WARM_UP - 1),
        CosineAnnealingLR(adam, STEPS - WARM_UP, final_lr_share * lr),
    ]
    schedule = SequentialLR(adam, phases, [WARM_UP])
    numbers = [range(first, first + BATCH) for first in range(0, STEPS * BATCH, BATCH)]
    dataset, flow_loss, lines = TrainingData(settings.data, seed), FlowLoss(spec.architecture), []
    with closing(training_batches(dataset, spec, seed, numbers, False, 1)) as batches:
        for batch, noise in batches:
            adam.zero_grad()
            loss = flow_loss(model, batch, noise)["total"].mean()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            lines.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": schedule.get_last_lr()[0]})
            adam.step()
            schedule.step()
    weights = {}
    for weight in weight_table(model):
        weights.update(zip(weight.parts, weight.to_parts([model.get_parameter(weight.name).detach()]), strict=True))
    return lines, weights


@pytest.fixture(scope="module")
def plain(runs, words):
    spec = store.latest_checkpoint(str(runs / "one")).manifest.run.spec
    return lambda **changes: plain_loop(load_settings("tiny", words), spec, **RECIPE | changes)


@pytest.mark.parametrize("name", LAYOUTS)
def test_ten_steps_agree_with_plain_adamw(runs, plain, name):
    lines, weights = plain()
    assert min(line["grad_norm"] for line in lines) > RECIPE["clip"]
    for got, want in zip(read_metrics(str(runs / name)), lines, strict=True):
        assert {key: got[key] for key in want} == pytest.approx(want, rel=1e-5)
    trained = tensors_of(runs / name)
    assert distance(trained, weights) <= 1e-5
    assert max(distance(trained, {key: weights[key]}) for key in weights) <= 1e-4


@pytest.mark.parametrize("change", ["beta1=0.9", "beta2=0.95", "weight_decay=0.01", "clip=1e9", "final_lr_share=0.01"])
def test_each_part_of_the_recipe_would_show_if_it_were_lost(runs, plain, change):
    name, value = change.split("=")
    assert distance(tensors_of(runs / "one"), plain(**{name: float(value)})[1]) > 1e-4
