"""Every entry of the oracle, which Fast-WAM's own modules computed, through the product's own code."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import DATA

from wamkit.checkpoints.formats.fastwam import read_fastwam
from wamkit.configs.model import Architecture
from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.model.batch import Batch, Conditions, Noise, pack_text
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.flow import LossWeight
from wamkit.pipeline.model.initial import resize_weight
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table
from wamkit.pipeline.training.known_robots import END_LAYERS

FOLDER = Path(os.environ.get("WAM_ORACLE") or DATA / "oracle")
SHAPE = json.loads((FOLDER / "shape.json").read_text())
GIVEN = load_file(FOLDER / "inputs.safetensors")
EXPECTED = load_file(FOLDER / "expected.safetensors")
GRAD_NORMS = json.loads((FOLDER / "grad_norms.json").read_text())

TRAINING = ["simple", "latent"]
SAMPLING = {
    "simple": {"paradigm": "simple"},
    "latent": {"paradigm": "latent"},
    "three_video_steps": {"paradigm": "explicit", "video_steps": 3},
    "explicit": {"paradigm": "explicit"},
}


def oracle_model(dtype=torch.float32, **settings):
    architecture = Architecture(**{k: v for k, v in SHAPE.items() if k in Architecture.model_fields}, **settings)
    with torch.device("meta"):
        model = WorldActionModel(
            architecture, SHAPE["text_dim"], [SHAPE["action_dim"]], [SHAPE["state_dim"]], SHAPE["latent"]
        )
    return load_weights(model, read_fastwam(FOLDER / "checkpoint.pt"), torch.device("cpu"), dtype, "the oracle")


def oracle_batch():
    size = len(GIVEN["latents"])
    unpadded = [text[:length] for text, length in zip(GIVEN["text"], GIVEN["text_length"], strict=True)]
    text = pack_text(unpadded, range(size), SHAPE["text_len"])
    batch = Batch(
        visible=torch.ones(size, *SHAPE["latent"][1:], dtype=torch.bool),
        action_value_mask=torch.ones_like(GIVEN["actions"][:, 0], dtype=torch.bool),
        conditions=Conditions(*text, GIVEN["state"], torch.ones(size, dtype=torch.bool), torch.zeros(size).long()),
        **{name: GIVEN[name] for name in ("latents", "frame_is_pad", "actions", "action_is_pad", "has_actions")},
    )
    action_noise, tau_action = GIVEN["action_noise"][:, None], GIVEN["tau_action"][:, None]
    return batch, Noise(GIVEN["video_noise"][:, :, 1:], action_noise, GIVEN["tau_video"], tau_action)


def assert_near(got, want, name, tolerance=2e-5):
    want = torch.as_tensor(want)
    assert got.shape == want.shape, name
    assert (got - want).double().norm() <= tolerance * want.double().norm(), name


def assert_all_near(got, prefix, tolerance=2e-5):
    want = {name.removeprefix(prefix): tensor for name, tensor in EXPECTED.items() if name.startswith(prefix)}
    assert got.keys() == want.keys()
    for name in want:
        assert_near(got[name], want[name], prefix + name, tolerance)


def test_no_entry_is_left_out():
    cases = [f"train.{case}." for case in TRAINING] + [f"sample.{case}." for case in SAMPLING]
    assert [name for name in EXPECTED if not name.startswith((*cases, "flow.", "action_init."))] == []
    assert sorted(GRAD_NORMS) == sorted(TRAINING)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("paradigm", TRAINING)
def test_velocities_losses_and_gradients(paradigm, compiled):
    model = oracle_model(paradigm=paradigm)
    if compiled:
        # The graphs that Inductor would be given, with their recomputation, run operator by operator.
        compile_blocks(model, backend="aot_eager_decomp_partition", fullgraph=True)
    got = {}
    model.register_forward_hook(lambda _, __, out: got.update(video_velocity=out[0], action_velocity=out[1][:, 0]))
    losses = FlowLoss(model.architecture)(model, *oracle_batch())
    got |= {
        "loss": losses["total"].mean(),
        "loss_video": losses["video"].mean(),
        "loss_action": losses["action"].mean(),
    }
    assert_all_near(got, f"train.{paradigm}.")

    got["loss"].backward()
    norms = {
        name: gradient.double().norm()
        for weight in weight_table(model)
        for name, gradient in zip(weight.parts, weight.to_parts([model.get_parameter(weight.name).grad]), strict=True)
    }
    assert norms.keys() == GRAD_NORMS[paradigm].keys()
    for name, norm in norms.items():
        assert_near(norm, GRAD_NORMS[paradigm][name], name)


def as_in_validation(model, imagine):
    batch, noise = oracle_batch()
    return sample(model, batch.latents[:, :, :1], batch.conditions, noise.video, noise.action[:, 0], imagine)


@torch.inference_mode()
def as_in_a_policy(model, imagine):
    chunk = ActionSampler(model, SHAPE["latent"], GIVEN["action_noise"].shape[1], SHAPE["text_len"])
    texts = [chunk.text_kv(text[:length]) for text, length in zip(GIVEN["text"], GIVEN["text_length"], strict=True)]
    given = PolicyInputs(
        GIVEN["latents"][:, :, :1], GIVEN["state"], GIVEN["video_noise"][:, :, 1:], GIVEN["action_noise"]
    )
    return chunk.run(given, texts, imagine)


@pytest.mark.parametrize("run", [as_in_validation, as_in_a_policy])
@pytest.mark.parametrize("case", SAMPLING)
def test_sampling(case, run):
    model = oracle_model(**SAMPLING[case])
    imagined = run(model, imagine=True)
    got = {"actions": run(model, imagine=False).actions} | ({"latents": imagined.latents} if case == "explicit" else {})
    assert_all_near(got, f"sample.{case}.")
    assert_near(imagined.actions, EXPECTED[f"sample.{case}.actions"], "imagining changed the actions")


def test_loss_weight():
    tau = EXPECTED["flow.tau"]
    assert_all_near({"tau": tau, "weight": LossWeight(SHAPE["video_shift"])(tau)}, "flow.")


def test_action_expert_from_video_expert():
    tensors = read_fastwam(FOLDER / "checkpoint.pt")
    got = {
        name.removeprefix("mixtures.action."): resize_weight(tensors[name.replace(".action.", ".video.")], shape)
        for name, shape in stored_shapes(weight_table(oracle_model())).items()
        if name.startswith("mixtures.action.") and not name.startswith(END_LAYERS)
    }
    assert_all_near(got, "action_init.", 1e-4)
