"""Real-time chunking in a policy and its server, which take the prefix in the robot's units."""

from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
from made_models import lively_weights, make_model, make_spec, observe, policy_of, statistics

from wamkit import Observation, Policy, ServePreset, UserError
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import ModelSpec, RelativeActions, RobotSpec, Scaling, Statistics
from wamkit.pipeline.inference import adapter
from wamkit.pipeline.inference.client import RemotePolicy, build_request
from wamkit.pipeline.inference.openpi_presets import LiberoPreset
from wamkit.pipeline.inference.server import Server
from wamkit.pipeline.model.sampler import denoise

SPEC = make_spec(["image", "wrist_image"], max_delay=6)
GOOD = observe(SPEC)
LEFT_OVER = np.random.default_rng(0).uniform(-1, 3, (10, 7)).astype(np.float32)


@pytest.fixture(scope="module")
def policy():
    return policy_of(SPEC)


def scaled(**changes):
    return SPEC.model_copy(update={"scaling": Scaling(**dict(SPEC.scaling) | changes)})


def prefix_given_to_the_model(act):
    """Returns the result of `act()`, and the rows that the sampler was told to hold."""
    with patch("wamkit.pipeline.inference.action_sampler.denoise", wraps=denoise) as sampler:
        result = act()
    return result, sampler.call_args.args[5][sampler.call_args.kwargs["is_prefix"]].numpy()


def test_a_chunk_begins_with_the_prefix_and_depends_on_no_later_row(policy):
    def act(left_over, delay):
        return policy.act(**GOOD, prev_chunk_left_over=left_over, inference_delay=delay)

    chunk = act(LEFT_OVER, 4)
    assert np.array_equal(chunk[:4], LEFT_OVER[:4]) and chunk.dtype == np.float32
    assert np.array_equal(act(LEFT_OVER[:4].tolist(), np.int64(4)), chunk)
    assert (act(LEFT_OVER / 2, 4)[4:] != chunk[4:]).all()
    imagined, _ = policy.imagine(**GOOD, prev_chunk_left_over=LEFT_OVER, inference_delay=4)
    np.testing.assert_allclose(imagined, chunk, atol=1e-5)
    for unused in (LEFT_OVER, []):
        assert np.array_equal(act(unused, 0), policy.act(**GOOD))


def test_without_a_delay_it_acts_as_the_same_weights_do_without_max_delay(policy):
    plain = policy_of(make_spec(["image", "wrist_image"]))
    np.testing.assert_allclose(policy.act(**GOOD), plain.act(**GOOD), atol=1e-5)
    with pytest.raises(UserError, match="max_delay of 0"):
        plain.act(**GOOD, prev_chunk_left_over=LEFT_OVER, inference_delay=1)


def test_a_batch_may_mix_delays(policy):
    scenes = [Observation(*observe(SPEC, delay).values(), LEFT_OVER[delay // 2 :], delay) for delay in (6, 0, 3, 1)]
    np.testing.assert_allclose(policy.act_batch(scenes), [policy.act(*scene) for scene in scenes], atol=1e-5)


@pytest.mark.parametrize(("mode", "centre", "spread"), [("minmax", 1, 2), ("meanstd", 0.5, 2), ("quantile", 1.5, 1)])
@pytest.mark.parametrize("is_relative", [False, True])
def test_the_model_gets_the_prefix_in_its_own_units_measured_from_the_new_state(mode, centre, spread, is_relative):
    def with_quantiles(size):
        return statistics(size).model_copy(update={"q01": (0.5,) * size, "q99": (2.5,) * size})

    relative = RelativeActions(action_values=[0, 6], state_values=[3, 1], absolute=statistics(7))
    spec = scaled(
        mode=mode, action=with_quantiles(7), state=with_quantiles(8), relative=relative if is_relative else None
    )
    chunk, given = prefix_given_to_the_model(lambda: policy_of(spec).act(*GOOD.values(), LEFT_OVER, 5))
    learned = LEFT_OVER[:5].copy()
    if is_relative:
        learned[:, [0, 6]] -= GOOD["state"][[3, 1]]
    np.testing.assert_allclose(given, (learned - centre) / spread, atol=1e-6)
    assert np.array_equal(chunk[:5], LEFT_OVER[:5])


def test_clip_leaves_the_prefix_as_it_is():
    chunk = policy_of(SPEC, clip=True).act(*GOOD.values(), LEFT_OVER + 4, 2)
    assert np.array_equal(chunk[:2], LEFT_OVER[:2] + 4)
    assert (chunk[2:].min(), chunk[2:].max()) == (-1, 3)


def test_a_robot_cut_from_a_model_of_several_takes_its_own_sizes_and_units(tmp_path):
    narrow = make_spec(["image", "wrist_image"], action_dim=3, max_delay=6)
    millimetres = Statistics(min=[0] * 3, max=[500] * 3, mean=[250] * 3, std=[100] * 3)
    robots = [
        RobotSpec(name="wide", inputs=SPEC.inputs, scaling=SPEC.scaling),
        RobotSpec(name="narrow", inputs=narrow.inputs, scaling=scaled(action=millimetres).scaling),
    ]
    lab = ModelSpec.of_robots(SPEC.architecture, robots)
    policy = Policy.from_pretrained(make_model(tmp_path, lab, weights=lively_weights(lab)), robot="narrow")
    chunk, given = prefix_given_to_the_model(lambda: policy.act(*GOOD.values(), [[0, 250, 500]], 1))
    assert (chunk[0].tolist(), given.tolist()) == ([0, 250, 500], [[-1, 0, 1]])
    assert "delays of up to 6 actions" in (tmp_path / "model/README.md").read_text()


@pytest.mark.parametrize(
    ("left_over", "delay", "message"),
    [
        (LEFT_OVER, 7, "more than this model's max_delay of 6"),
        *[(LEFT_OVER, delay, "whole number") for delay in (-1, 2.0, True, "2")],
        (LEFT_OVER, None, "needs inference_delay"),
        (None, 2, "it has 0"),
        (LEFT_OVER[:1], 2, "it has 1"),
        (LEFT_OVER[:, :6], 2, r"\[rows, 7\], not \[10, 6\]"),
        (LEFT_OVER[None], 0, r"not \[1, 10, 7\]"),
        (LEFT_OVER[0], 1, r"not \[7\]"),
        ([[1], [1, 2]], 1, "should be numbers"),
        (LEFT_OVER * np.nan, 2, "row 0 .* not finite"),
        (LEFT_OVER * 1000, 2, r"far outside the training data: action\[0\]"),
    ],
)
def test_a_bad_prefix_is_refused(policy, left_over, delay, message):
    with pytest.raises(UserError, match=message):
        policy.act(**GOOD, prev_chunk_left_over=left_over, inference_delay=delay)


@pytest.mark.parametrize("preset", ["plain", "libero"])
def test_a_server_takes_back_the_rows_that_it_sent(preset):
    # A gripper from 0 to 1 is one that the `libero` preset converts.
    policy = policy_of(
        scaled(action=statistics(7).model_copy(update={"min": (-1,) * 6 + (0,), "max": (3,) * 6 + (1,)}))
    )
    server = Server(policy.spec, ServeSettings(port=0, preset=preset))
    request = build_request(type(server.adapter.preset), *GOOD.values())
    with server.running(policy), closing(RemotePolicy(server.url)) as robot:
        assert robot.metadata["max_delay"] == 6
        first = robot.infer(request)["actions"]
        later = request | {"prev_chunk_left_over": first[10:], "inference_delay": 6}
        for wrong in ({"inference_delay": 7}, {"prev_chunk_left_over": first[0]}, {"prev_chunk_left_over": "none"}):
            with pytest.raises(UserError, match=next(iter(wrong))):
                robot.infer(later | wrong)
        reply, given = prefix_given_to_the_model(lambda: robot.infer(later))
    assert np.array_equal(reply["actions"][:6], first[10:16])
    # The simulator's gripper is −1 where the model's is 1.
    want = -first[10:16, 6] if preset == LiberoPreset.name else 2 * first[10:16, 6] - 1
    np.testing.assert_allclose(given[:, 6], want, atol=1e-6)


class OneWay(ServePreset):
    name = "millimetres"

    def decode_request(self, message):
        return {"images": message["rgb"], "state": message["pose"], "prompt": "go"}

    def encode_reply(self, actions):
        return {"actions": 1000 * actions}


class BothWays(OneWay):
    @classmethod
    def decode_reply(cls, reply, metadata):
        return reply["actions"] / 1000


class OwnKey(OneWay):
    def encode_reply(self, actions):
        return {"targets": 1000 * actions}

    @classmethod
    def decode_reply(cls, reply, metadata):
        return reply["targets"] / 1000


class OwnKeyAndPrefix(OwnKey):
    def decode_prefix(self, rows, metadata):
        return rows / 1000


def observed_through(preset):
    message = {"rgb": GOOD["images"], "pose": GOOD["state"], "prev_chunk_left_over": 1000 * LEFT_OVER}
    with patch.object(adapter, "load_preset", return_value=preset):
        return adapter.ClientAdapter(SPEC, ServeSettings()).observation(message | {"inference_delay": 3})


@pytest.mark.parametrize("preset", [BothWays, OwnKeyAndPrefix])
def test_an_outside_preset_converts_the_prefix_back(preset):
    observation = observed_through(preset)
    np.testing.assert_allclose(observation.prev_chunk_left_over, LEFT_OVER, rtol=1e-6)
    assert observation.inference_delay == 3


@pytest.mark.parametrize("preset", [OneWay, OwnKey])
def test_a_preset_that_cannot_convert_it_back_refuses_it(preset):
    with pytest.raises(UserError, match="needs its decode_prefix"):
        observed_through(preset)
