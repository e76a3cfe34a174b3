"""How the trained weights are packed for ZeRO 2. test_layouts.py checks that training with them is right."""

import pytest
import torch

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.weights import weight_table
from wamkit.pipeline.runtime.plan import assumed_inputs
from wamkit.pipeline.training.flat_weights import FlatWeights, group_weights, layer_of


def model_of(preset):
    settings = load_settings(preset)
    return model_to_train(ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings)), settings)


@pytest.mark.parametrize("is_split", [False, True])
def test_the_full_model_is_38_parameters_of_one_rate_and_one_kind_of_split(is_split):
    model = model_of("libero")
    table = weight_table(model)
    groups = group_weights(model, table, 200_000_000, is_split)
    assert sorted(weight for group in groups for weight in group) == sorted(table)
    assert [len({layer_of(weight) for weight in group}) for group in groups[2:]] == [1] * 30 + [5] * 6
    for group in groups:
        assert len({(weight.expert, is_split and weight.split_axis is None) for weight in group}) == 1


def test_weights_are_views_that_exist_only_until_their_gradient_does():
    model = model_of("tiny")
    weights = [weight for weight in weight_table(model) if weight.name.startswith("action.head.")]
    flat = FlatWeights(model, weights, 3, torch.device("cpu"))
    head = model.action.head
    assert head.weight is None and head.bias is None
    assert len(flat.values) % 3 == 0

    flat.bind()
    assert head.weight.shape == (7, 64) and head.weight.untyped_storage() is flat.values.untyped_storage()
    (2 * head.bias.sum()).backward()
    assert head.weight is None
    gradients = dict(zip([weight.name for weight in flat.weights], flat.split(flat.values.grad), strict=True))
    assert gradients["action.head.bias"].tolist() == [2] * 7
    assert flat.values.grad.sum() == 14


def test_every_large_weight_of_the_full_model_is_aligned():
    model = model_of("libero")
    for weights in group_weights(model, weight_table(model), 200_000_000, False):
        flat = FlatWeights(model, weights, 8, torch.device("meta"))
        assert all(view.storage_offset() % 128 == 0 for view in flat.split(flat.values) if view.numel() > 1000)
