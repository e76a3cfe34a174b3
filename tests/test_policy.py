import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from made_models import make_model, make_spec, observe, random_weights
from support import ROOT
from wan_folders import TEXT_DIM, make_wan_encoders

from wamkit.configs.errors import UserError
from wamkit.data_prep.encoders import identify_encoders
from wamkit.pipeline import Observation, Policy
from wamkit.pipeline.inference import instructions, loading
from wamkit.pipeline.runtime.device import choose_device

SPEC = make_spec()
GOOD = observe(SPEC)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("policy"))


def test_importing_the_package_loads_nothing():
    code = (
        "import sys, wamkit.pipeline.bench; assert not {'torch', 'wamkit.pipeline.inference.policy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("paradigm", ["simple", "explicit", "latent"])
def test_a_seed_gives_the_same_actions_alone_and_in_a_batch(tmp_path, paradigm):
    policy = Policy.from_pretrained(make_model(tmp_path, make_spec(paradigm=paradigm)))
    observations = [observe(SPEC, seed) for seed in range(7)]
    alone = np.stack([policy.act(**observation) for observation in observations])
    assert alone.dtype == np.float32 and alone.shape == (7, 32, 7)
    assert np.array_equal(alone[0], policy.act(**GOOD))
    np.testing.assert_allclose(policy.act_batch([Observation(**each) for each in observations]), alone, atol=1e-5)


def test_every_input_matters(model):
    policy, other = Policy.from_pretrained(model), observe(SPEC, 1)
    for name in GOOD:
        assert not np.array_equal(policy.act(**GOOD), policy.act(**GOOD | {name: other[name]})), name
    assert not np.array_equal(*(policy.act(**GOOD | {"seed": None}) for _ in range(2)))


def test_units_are_the_robots_own(tmp_path):
    """With a velocity of zero, the normalised actions are the noise. The range of every value is −1 to 3."""
    weights = random_weights(SPEC)
    for part in ("weight", "bias"):
        weights[f"mixtures.action.head.{part}"].zero_()
    model = make_model(tmp_path, weights=weights)
    policy = Policy.from_pretrained(model)
    want = 1 + 2 * policy.noise(0)[1].numpy()
    np.testing.assert_allclose(policy.act(**GOOD), want, atol=1e-6)
    np.testing.assert_allclose(Policy.from_pretrained(model, clip=True).act(**GOOD), want.clip(-1, 3), atol=1e-6)
    np.testing.assert_allclose(policy.prepare(Observation(**GOOD)).state, (GOOD["state"] - 1) / 2, atol=1e-6)


def test_imagining_shows_the_current_frame_first_and_changes_no_action(model):
    policy = Policy.from_pretrained(model)
    red, blue = (np.full((50, 70, 3), colour, np.uint8) for colour in ([200, 0, 0], [0, 0, 200]))
    observation = GOOD | {"images": {"wrist": blue, "front": red, "unused": None}}
    actions, video = policy.imagine(**observation)
    np.testing.assert_allclose(actions, policy.act(**observation), atol=1e-5)
    assert video.shape == (9, 32, 64, 3) and video.dtype == np.uint8
    assert (video[0, :, :32] == red[0, 0]).all() and (video[0, :, 32:] == blue[0, 0]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": {"front": GOOD["images"]["front"]}}, "no image for the camera wrist"),
        ({"images": GOOD["images"]["front"]}, "should be a dict"),
        ({"images": GOOD["images"] | {"wrist": np.zeros((3, 8, 8), np.uint8)}}, r"wrist should be RGB.*\[3, 8, 8\]"),
        ({"images": GOOD["images"] | {"wrist": np.full((8, 8, 3), np.nan)}}, "wrist should be RGB as uint8"),
        ({"state": np.zeros(7)}, r"8 values, not \[7\]"),
        ({"state": None}, "8 values, not none"),
        ({"state": "abc"}, "8 numbers"),
        ({"state": [0, 0, np.nan, 0, 1e300, 0, 0, 0]}, "not finite at index 2, 4"),
        ({"instruction": None}, "should be text"),
        ({"instruction": "a" * 10_001}, "at most 10,000"),
        ({"seed": -1}, "whole number"),
    ],
)
def test_bad_input_is_named(model, change, message):
    with pytest.raises(UserError, match=message):
        Policy.from_pretrained(model).act(**GOOD | change)


def test_a_batch_of_dicts_is_refused(model):
    with pytest.raises(UserError, match="a list of Observation, and this one holds a dict"):
        Policy.from_pretrained(model).act_batch([GOOD])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_actions_that_are_not_finite_are_never_returned(tmp_path, fault):
    policy = Policy.from_pretrained(make_model(tmp_path, make_spec(action_steps=1)), clip=True)
    policy.model.action.head.bias[0] = fault
    with pytest.raises(UserError, match="not finite"):
        policy.act(**GOOD)


def test_instructions_are_cached_up_to_a_limit(model, monkeypatch):
    monkeypatch.setattr(instructions, "CACHED_INSTRUCTIONS", 2)
    policy, asked = Policy.from_pretrained(model), []
    embed = policy.text.embed
    policy.text.embed = lambda texts: asked.extend(texts) or embed(texts)
    for instruction in "abaacab":
        policy.act(**GOOD | {"instruction": instruction})
    assert asked == list("abcb")


@pytest.mark.parametrize("name", ["mps", "meta", "gpu", "cuda:-1", "cuda:99"])
def test_a_device_that_cannot_be_used_is_named(model, name):
    for option in ("device", "text_device"):
        with pytest.raises(UserError, match=f"device {name}"):
            Policy.from_pretrained(model, **{option: name})


def test_a_gpu_is_chosen_by_its_number_the_rank_or_the_caller(monkeypatch):
    for name, value in {"is_available": True, "device_count": 4, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    chosen = [choose_device(*given) for given in [[None], ["cuda"], [torch.device("cuda:3")], ["auto", 5], ["cpu", 1]]]
    assert list(map(str, chosen)) == ["cuda:2", "cuda:2", "cuda:3", "cuda:1", "cpu"]


def test_a_gpu_that_is_too_small_gets_a_remedy(model, monkeypatch):
    monkeypatch.setattr(loading, "load_weights", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(UserError, match=r"out of memory.*--text-device cpu"):
        Policy.from_pretrained(model)


def test_a_load_lists_what_is_missing_or_extra(tmp_path):
    weights = random_weights(SPEC)
    weights["lora.weight"] = weights.pop("proprio_encoder.bias")
    with pytest.raises(UserError, match=r"1 missing: proprio_encoder.bias\n  1 extra: lora.weight"):
        Policy.from_pretrained(make_model(tmp_path, weights=weights))


def test_a_folder_stands_in_for_the_encoders_only_with_the_same_weights(tmp_path):
    right, wrong = (make_wan_encoders(tmp_path / str(seed), seed) for seed in range(2))
    spec = make_spec(inputs={"encoders": identify_encoders(str(right))[0], "text_dim": TEXT_DIM})
    model = make_model(tmp_path, spec, overrides=["train.precision=bf16"])
    actions, video = Policy.from_pretrained(model, encoders=right, text_device="cpu").imagine(**GOOD)
    assert actions.shape == (32, 7) and video.shape == (9, 32, 64, 3)
    with pytest.raises(UserError, match="is not the one that prepared the data"):
        Policy.from_pretrained(model, encoders=wrong)


def test_loading_holds_one_copy_of_the_weights(tmp_path):
    sizes = {"layers": 8, "heads": 8, "head_dim": 48, "width": 384, "ffn": 1536, "action_width": 256, "action_ffn": 512}
    model = make_model(tmp_path, make_spec(**sizes))
    command = [sys.executable, ROOT / "scripts/check_full_size.py", "--measure-load", model]
    assert 0.95 < float(subprocess.run(command, check=True, capture_output=True).stdout) < 1.2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_compiled_padded_batch_on_a_gpu_acts_as_the_cpu_does(model):
    observations = [Observation(**observe(SPEC, seed)) for seed in range(3)]
    got, want = (Policy.from_pretrained(model, device=name).act_batch(observations) for name in ("cuda", "cpu"))
    # On a GPU the latents are bf16.
    assert np.linalg.norm(got - want) < 1e-2 * np.linalg.norm(want)
