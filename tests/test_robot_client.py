"""The robot's client against a scripted server, which answers at the tick that a test chooses."""

import itertools
import threading
import time
from concurrent.futures import wait
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import scripted_server

from wamkit_client import ChunkClient, ClientError, OutOfActions, RobotClient, ServerLost, robot_client

METADATA = {"preset": "plain", "fps": 50, "action_horizon": 32, "action_dim": 2, "cameras": ["front"]}
IMAGES = {"front": np.zeros((4, 4, 3), np.uint8)}


class Rig(ExitStack):
    """A state is the tick, and an action is the tick that it is for and the number of the request that made it."""

    def __init__(self, max_delay=12, **options):
        super().__init__()
        self.requests, self.gate, self.tick, self.now = [], threading.Semaphore(0), 0, 0.0
        self.enter_context(pytest.MonkeyPatch.context()).setattr(robot_client, "monotonic", lambda: self.now)
        metadata = METADATA | ({"max_delay": max_delay} if max_delay else {})
        url = self.enter_context(scripted_server(self.answer, metadata))
        self.callback(self.gate.release, 9)
        self.client = self.enter_context(RobotClient(url, **options))

    def answer(self, request):
        self.gate.acquire()
        chunk = np.float32([[request["state"][0] + row, len(self.requests)] for row in range(32)])
        if "inference_delay" in request:
            chunk[: request["inference_delay"]] = request["prev_chunk_left_over"]
        self.requests.append(request)
        return chunk

    def start(self, instruction="go"):
        self.gate.release()
        self.client.start(IMAGES, [self.tick], instruction)

    def play(self, ticks, delays, period=0.02):
        """Returns the actions. Each reply comes the next of `delays` ticks after its request, and the last repeats."""
        delays, due, actions = itertools.chain(delays, itertools.repeat(delays[-1])), None, []
        for _ in range(ticks):
            if self.tick == due:
                due = None
                self.gate.release()
                wait([self.client._request.chunk])
            actions.append(self.client.step(IMAGES, [self.tick]))
            if due is None and self.client._request:
                due = self.tick + next(delays)
            self.tick += 1
            self.now += period
        return np.array(actions)

    def jumps(self, actions):
        """Counts the chunks that took over at another row than the first after their prefix."""
        numbers, first_ticks = np.unique(actions[:, 1], return_index=True)
        requests = [self.requests[int(number)] for number in numbers]
        joins = [request["state"][0] + request.get("inference_delay", 0) for request in requests]
        return int((first_ticks != joins).sum())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=30))
def test_each_tick_gets_its_own_action_and_chunks_join(delays):
    with Rig() as rig:
        rig.start()
        actions = rig.play(200, delays)
    assert actions[:, 0].tolist() == list(range(200))
    assert rig.jumps(actions) == rig.client.unjoined_chunks == 0 and actions[-1, 1] > 15


def test_the_prefix_follows_the_measured_delay_and_not_the_first_call():
    with Rig() as rig:
        rig.start()
        rig.play(400, [3] * 10 + [1])
    prefixes = [request.get("inference_delay") for request in rig.requests]
    assert prefixes[:8] == [None, 12, 12, 12, 12, 12, 4, 4] and prefixes[-1] == 2
    assert set(np.diff([request["state"][0] for request in rig.requests[7:]])) == {10}
    assert {request["prompt"] for request in rig.requests} == {"go"}


def test_a_reply_that_outlasts_its_prefix_is_asked_for_again():
    with Rig() as rig:
        rig.start()
        actions = rig.play(100, [2] * 6 + [8, 2])
    assert [request["inference_delay"] for request in rig.requests[7:9]] == [3, 9]
    assert 7 not in actions[:, 1] and rig.jumps(actions) == 0


@pytest.mark.parametrize("max_delay", [0, 4])
def test_a_delay_over_the_models_is_played_and_reported_once(max_delay, caplog):
    with Rig(max_delay) as rig:
        rig.start()
        actions = rig.play(200, [15])
    assert actions[:, 0].tolist() == list(range(200))
    assert {request.get("inference_delay", 0) for request in rig.requests[1:]} == {max_delay}
    assert rig.client.unjoined_chunks == rig.jumps(actions) == 13
    assert caplog.text.count(f"model.max_delay={max_delay}") == 1


def test_no_action_is_repeated_when_they_run_out_and_the_late_chunk_is_dropped():
    with Rig() as rig:
        with pytest.raises(OutOfActions, match="call start"):
            rig.play(1, [1])
        rig.start()
        assert rig.play(32, [99])[:, 0].tolist() == list(range(32))
        with pytest.raises(OutOfActions, match="has not answered in 32 ticks"):
            rig.play(1, [99])
        rig.gate.release()
        with pytest.raises(OutOfActions, match="no actions are planned"):
            rig.play(1, [1])
        rig.tick = 500
        rig.start("stop")
        assert rig.play(50, [3])[:, 0].tolist() == list(range(500, 550))
    assert rig.requests[-1]["prompt"] == "stop"


def test_a_chunk_that_is_wholly_in_the_past_is_not_used():
    with Rig() as rig, pytest.raises(OutOfActions, match="ran out"):
        rig.start()
        rig.play(33, [32])


@pytest.mark.parametrize(("period", "ticks", "late"), [(0.6, 1, "0.58"), (0.1, 7, "0.56")])
def test_actions_go_stale_while_the_loop_pauses_or_crawls(period, ticks, late):
    with Rig() as rig:
        rig.start()
        rig.play(ticks, [99], period)
        with pytest.raises(OutOfActions, match=f"is {late} s behind"):
            rig.play(1, [99])
        assert rig.client.actions_left == 0


def test_a_chunk_that_was_set_aside_is_used_if_the_next_is_too_late():
    with Rig(10) as rig:
        rig.start()
        actions = rig.play(100, [2] * 6 + [8, 15, 2])
    assert actions[:, 0].tolist() == list(range(100))
    assert 7 in actions[:, 1] and rig.client.unjoined_chunks >= 1


def test_a_key_is_never_quoted():
    with scripted_server(None, METADATA) as url:
        RobotClient(url, "made-up\r\n").close()
        with pytest.raises(ClientError, match="not printable ASCII") as refusal:
            RobotClient(url, "made\nup")
    assert "made" not in str(refusal.value)


@pytest.mark.parametrize(("period", "warnings"), [(0.02, 0), (0.021, 0), (1 / 30, 1), (0, 1)])
def test_a_loop_at_another_rate_is_warned(period, warnings, caplog):
    with Rig() as rig:
        rig.start()
        rig.play(120, [2], period)
    assert caplog.text.count("are for 50 Hz") == warnings


def test_a_silent_server_holds_up_neither_start_nor_close():
    with Rig(timeout=2) as rig:
        rig.client._server.timeout = 0.1
        began = time.monotonic()
        with pytest.raises(ServerLost, match=r"has not answered in 0\.1 s"):
            rig.client.start(IMAGES, [0], "go")
        assert time.monotonic() - began < 5, "a polite close would wait for 10 s"
        with pytest.raises(ServerLost):
            rig.client.step(IMAGES, [0])


def test_a_camera_may_reuse_its_buffer():
    seen = SimpleNamespace(frames=[], go=threading.Event())

    def answer(request):
        seen.go.wait()
        seen.frames.append(request["images"]["front"].max())
        return np.zeros((32, 2))

    frame = IMAGES["front"].copy()
    with scripted_server(answer, METADATA) as url, closing(ChunkClient(url)) as client:
        chunks = [client.submit({"front": frame}, None, "go") for _ in range(2)]
        frame += 1
        seen.go.set()
        assert all(client.result(chunk).flags.writeable for chunk in chunks)
    assert seen.frames == [0, 0]


@pytest.mark.parametrize("actions", [np.zeros((31, 2)), np.full((32, 2), np.nan), None])
def test_malformed_actions_never_reach_the_robot(actions):
    with scripted_server(lambda _: actions, METADATA) as url, RobotClient(url) as client:
        with pytest.raises(ClientError, match="not 32 rows of 2 finite values"):
            client.start(IMAGES, [0], "go")
        assert client.actions_left == 0


@pytest.mark.parametrize(
    ("metadata", "options", "state", "message"),
    [
        ({}, {}, [0], "is another server"),
        (METADATA | {"preset": "libero"}, {}, [0], "has --preset libero"),
        (METADATA, {"replan": 0}, [0], "replan should be"),
        (METADATA, {"max_pause": 0}, [0], "max_pause should be"),
        (METADATA, {"timeout": -1}, [0], "timeout should be"),
        (METADATA, {"timeout": None}, [0], "timeout should be"),
        (METADATA, {"replan": "10"}, [0], "replan should be"),
        (METADATA, {}, {"elbow": 1}, "the state should be an array of numbers"),
    ],
)
def test_mistakes_are_named(metadata, options, state, message):
    with (
        scripted_server(None, metadata) as url,
        pytest.raises(ClientError, match=message),
        RobotClient(url, **options) as client,
    ):
        client.start(IMAGES, state, "go")


def test_a_dropped_frame_and_a_mistyped_address_are_no_lost_server():
    with scripted_server(None, METADATA) as url:
        with ChunkClient(url) as client, pytest.raises(ClientError, match="camera front should be an array"):
            client.submit({"front": None}, [0], "go")
        with pytest.raises(ClientError, match="write ws://HOST:PORT") as refusal:
            RobotClient(url.removeprefix("ws://"))
    assert not isinstance(refusal.value, ServerLost)
