"""`wam serve`, always on loopback."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest.mock import Mock, patch

import h5py
import made_sources
import msgpack
import numpy as np
import openpi_robots
import psutil
import pytest
import torch
from made_models import make_model, make_spec, observe, statistics
from openpi_robots import drive
from servers import is_listening
from support import WAM
from websockets import InvalidStatus
from websockets.sync.client import connect

from wamkit.configs.errors import UserError
from wamkit.configs.serve import ServeSettings
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.inference import wire
from wamkit.pipeline.inference.adapter import ClientAdapter
from wamkit.pipeline.inference.batcher import Batcher
from wamkit.pipeline.inference.client import RemotePolicy
from wamkit.pipeline.inference.openpi_presets import picture_box
from wamkit.pipeline.inference.server import Server
from wamkit.pipeline.model.sampler import denoise

CAMERAS = ["observation.images.image", "observation.images.wrist_image"]
SPEC = make_spec(CAMERAS, action_steps=1)
GOOD = observe(SPEC)
REQUEST = {"images": GOOD["images"], "state": GOOD["state"], "prompt": GOOD["instruction"], "seed": np.int64(0)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("serve"), SPEC)


@pytest.fixture
def policy(model):
    return Policy.from_pretrained(model)


@contextmanager
def serving(policy, key=None, **settings):
    server = Server(policy.spec, ServeSettings(port=0, **settings), key)
    with server.running(policy):
        yield server.url


def port_of(url):
    return int(url.rpartition(":")[2])


def health(url):
    with closing(HTTPConnection("127.0.0.1", port_of(url))) as connection:
        connection.request("GET", "/healthz")
        return connection.getresponse().status


def libero_scenes(count):
    generator = np.random.default_rng(0)
    images = generator.integers(0, 256, (count, 2, 224, 224, 3), np.uint8)
    return images, generator.random((count, 8)), [f"open drawer {number % 5}" for number in range(count)]


@pytest.mark.parametrize("lowest", [0, -1])
def test_openpis_libero_client_gets_the_policys_actions_with_the_simulators_gripper(tmp_path, lowest):
    action = statistics(7).model_copy(update={"min": (lowest,) * 7, "max": (1,) * 7})
    spec = SPEC.model_copy(update={"scaling": SPEC.scaling.model_copy(update={"action": action})})
    policy = Policy.from_pretrained(make_model(tmp_path, spec))
    (images,), (state,), (prompt,) = libero_scenes(1)
    want = policy.act(dict(zip(CAMERAS, images, strict=True)), state, prompt, seed=4)
    with serving(policy, "dummy-key", preset="libero", seed=4) as url:
        got = drive(openpi_robots.libero, url, tmp_path, images=images, state=state, prompt=prompt, key="dummy-key")
        with closing(RemotePolicy(url, "dummy-key")) as remote:
            stored = remote.act({"image": images[0], "wrist_image": images[1]}, state, prompt)
    assert np.array_equal(got["actions"][:, :6], want[:, :6])
    assert np.array_equal(got["actions"][:, 6], want[:, 6] if lowest else np.where(want[:, 6] > 0.5, -1, 1))
    assert np.array_equal(stored[:, 6], want[:, 6] if lowest else want[:, 6] > 0.5)
    assert got["fps"] == 20 and got["infer_ms"] > 0 and got["prev_total_ms"] > 0


def test_a_crowd_with_bad_requests_and_hang_ups_gets_right_answers_in_flat_memory(model, policy, tmp_path):
    images, states, prompts = libero_scenes(20)
    scenes = enumerate(zip(images, states, prompts, strict=True))
    want = np.stack([policy.act(dict(zip(CAMERAS, pair, strict=True)), *rest, seed) for seed, (pair, *rest) in scenes])
    given = {"images": images, "states": states, "prompts": prompts}
    command = [*WAM, "serve", model, "--port", "0", "--preset", "libero"]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
    try:
        url = server.stdout.readline().split()[-1]
        assert url.startswith("ws://127.0.0.1:")
        drive(openpi_robots.crowd, url, tmp_path, **given, each=30)
        before = (process := psutil.Process(server.pid)).memory_info().rss
        got = drive(openpi_robots.crowd, url, tmp_path, **given, each=250)
        growth = process.memory_info().rss - before
    finally:
        server.terminate()
        server.communicate(timeout=30)
    assert len(got["which"]) == 2000 and got["refused"].max() > 10 and got["batch"].max() > 1
    np.testing.assert_allclose(got["actions"], want[got["which"]], atol=1e-5)
    assert growth < 20e6  # of 600 MB sent
    assert server.returncode == 0 and "Traceback" not in (tmp_path / "log").read_text()


def array(**fields):
    plain = {"__ndarray__": True, "data": bytes(8), "dtype": "<f8", "shape": [1]} | fields
    return msgpack.packb({"state": {name.encode(): value for name, value in plain.items()}})


def with_image(image):
    return wire.pack(REQUEST | {"images": GOOD["images"] | {CAMERAS[1]: image}})


def test_a_bad_request_gets_a_short_error_and_the_next_is_served(policy):
    bad = [
        (b"", "not msgpack"),
        ("text", "not msgpack"),
        (msgpack.packb([1]), "should be a map"),
        (msgpack.packb([[[]] * 100] * 100), "lists and maps"),
        (array(dtype="|O"), "dtype"),
        (array(dtype=7), "not msgpack"),
        (array(shape=[1 << 40, 1 << 40]), "not msgpack"),
        (wire.pack({"prompt": "go", "observation/image": 0}), "needs --preset libero"),
        (wire.pack(REQUEST | {"prompt": None}), "--prompt"),
        (wire.pack(REQUEST | {"images": {}}), f"no image for the camera {CAMERAS[0]}"),
        (wire.pack(REQUEST | {"state": np.zeros(3)}), "8 values"),
        (wire.pack(REQUEST | {"state": [np.inf] * 8}), "not finite"),
        (wire.pack(REQUEST | {"seed": 0.5}), "whole number"),
        (wire.pack(REQUEST | {"sede": 1}), "unknown key `sede`; did you mean seed?"),
        (wire.pack(REQUEST | {"observation/state": GOOD["state"]}), "send one"),
        (wire.pack(REQUEST | {"noise": np.zeros(3)}), "`noise` can only be"),
        (wire.pack(REQUEST | {"state": 1000 * GOOD["state"]}), "far outside the training data"),
        (with_image(np.pad(GOOD["images"][CAMERAS[1]], [(6, 6), (0, 0), (0, 0)])), "padded with black bars"),
        (with_image(np.zeros((3, 9, 9), np.uint8)), "needs --preset aloha"),
        (with_image(np.full((9, 9, 3), 255.0)), "between 0 and 1"),
        (with_image(np.full((9, 9, 3), np.nan)), "between 0 and 1"),
        (with_image(np.zeros((1, 9000, 3), np.uint8)), "1 to 8192"),
    ]
    with serving(policy) as url, connect(url, proxy=None) as client:
        assert wire.unpack(client.recv())["cameras"] == CAMERAS
        for data, message in bad:
            client.send(data)
            assert message in (answer := client.recv()) and "Traceback" not in answer
        for data in (wire.pack(REQUEST), with_image(GOOD["images"][CAMERAS[1]] / 255)):
            client.send(data)
            assert np.array_equal(wire.unpack(client.recv())["actions"], policy.act(**GOOD))


def test_a_fault_in_the_model_reaches_only_the_client_that_met_it(policy):
    run = policy.run
    with serving(policy) as url, closing(RemotePolicy(url)) as remote:
        policy.run = lambda _: 1 / 0
        with pytest.raises(UserError, match=r"see its log$"):
            remote.infer(REQUEST)
        policy.run = run
        assert remote.infer(REQUEST)["actions"].shape == (32, 7)
        policy.model.action.head.bias[0] = torch.nan
        with pytest.raises(UserError, match="not finite"):
            remote.infer(REQUEST)


def test_a_prompt_that_the_encoder_fails_on_spoils_no_other_in_its_batch(policy):
    embed = policy.text.embed
    policy.text.embed = lambda texts: 1 / 0 if texts == ["bad"] else embed(texts)
    batcher = Batcher(policy, ClientAdapter(SPEC, ServeSettings()))
    bad, good = (batcher.submit(wire.pack(request)) for request in (REQUEST | {"prompt": "bad"}, REQUEST))
    with batcher.running():
        assert np.array_equal(good.result(30)["actions"], policy.act(**GOOD))
        assert isinstance(bad.exception(30), UserError)


def test_a_new_instruction_holds_up_no_other_robot(policy):
    want, embed, go = policy.act(**GOOD), policy.text.embed, threading.Event()
    policy.text.embed = lambda texts: (texts != ["new"] or go.wait(30)) and embed(texts)
    batcher = Batcher(policy, ClientAdapter(SPEC, ServeSettings()))
    new, known = (batcher.submit(wire.pack(request)) for request in (REQUEST | {"prompt": "new"}, REQUEST))
    with batcher.running():
        assert np.array_equal(known.result(20)["actions"], want) and not new.done()
        go.set()
        assert np.array_equal(new.result(30)["actions"], policy.act(**GOOD | {"instruction": "new"}))


def test_every_batch_size_is_warmed_up_before_serving(policy):
    policy.warm_up = Mock()
    with serving(policy, max_batch=6):
        policy.warm_up.assert_called_once_with(6)


def test_a_batch_too_large_for_the_gpu_is_found_while_warming_up(policy):
    policy.run = Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(UserError, match="lower --max-batch"), serving(policy):
        pass


def test_a_red_frame_gives_the_same_latent_through_prepare_the_policy_and_the_server(tmp_path):
    red, state = np.full((48, 64, 3), [220, 30, 10], np.uint8), np.zeros(14)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["action"] = file["observations/qpos"] = [state] * 2
        file["observations/images/cam_high"] = [red] * 2
    shards = made_sources.run(tmp_path / "episode_0.hdf5", tmp_path / "s", "prepare.fps=50", "prepare.instruction=go")
    prepared = shards.window(0, 0)["latents"][:, :1]
    policy = Policy.from_pretrained(make_model(tmp_path, make_spec(["cam_high"], 14, 14)))
    assert policy.video.decode(prepared[None].float())[0, :, 0, 8, 8].tolist() == pytest.approx(red[0, 0], abs=2)

    def latent(act):
        """That which the sampler is given."""
        with patch("wamkit.pipeline.inference.action_sampler.denoise", wraps=denoise) as sampler:
            act({"cam_high": red}, state, "go")
        return sampler.call_args.args[3][0].to(prepared.dtype)

    assert torch.equal(latent(policy.act), prepared)
    for preset in ("plain", "aloha"):
        with serving(policy, preset=preset) as url, closing(RemotePolicy(url)) as remote:
            assert torch.equal(latent(remote.act), prepared), preset


def test_messages_and_clients_are_capped(policy):
    with serving(policy, max_message_mb=1, max_clients=2) as url, closing(RemotePolicy(url)) as good:
        with closing(RemotePolicy(url)) as greedy:
            with pytest.raises(UserError, match="HTTP 503"):
                RemotePolicy(url)
            with pytest.raises(UserError, match="message too big"):
                greedy.infer(REQUEST | {"more": bytes(1 << 20)})
        assert np.array_equal(good.act(**GOOD), policy.act(**GOOD))


def test_it_is_healthy_only_once_warm_and_stays_so_while_busy(policy):
    server, run, busy, go = Server(SPEC, ServeSettings(port=0)), policy.run, threading.Event(), threading.Event()
    listening = []
    policy.run = lambda requests: listening.append(is_listening(port_of(server.url))) or run(requests)
    with server.running(policy), closing(RemotePolicy(server.url)) as remote, ThreadPoolExecutor() as pool:
        assert listening == [False]
        policy.run = lambda requests: busy.set() or (go.wait(30) and run(requests))
        answer = pool.submit(remote.infer, REQUEST)
        assert busy.wait(30) and health(server.url) == 200
        go.set()
        assert answer.result()["actions"].shape == (32, 7)
        with pytest.raises(UserError, match="cannot listen"):
            Server(SPEC, ServeSettings(port=port_of(server.url)))


def test_the_key_is_checked(policy, monkeypatch):
    monkeypatch.delenv("WAM_API_KEY", raising=False)
    with serving(policy, "dummy-key") as url:
        assert health(url) == 200
        for key in (None, "dummy-ke", "dummy-key2"):
            with pytest.raises(UserError, match="HTTP 401; set WAM_API_KEY"):
                RemotePolicy(url, key)
    with serving(policy) as url, pytest.raises(InvalidStatus, match="403"), connect(url, origin="null", proxy=None):
        pass


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "robot.invalid"])
def test_any_address_but_loopback_needs_a_key(model, capsys, monkeypatch, host):
    monkeypatch.setenv("WAM_API_KEY", "")
    monkeypatch.setattr("wamkit.pipeline.inference.server._bind", lambda *_: pytest.fail("it would have listened"))
    assert main(["serve", str(model), "--host", host]) == 1
    assert "set WAM_API_KEY" in capsys.readouterr().err


def test_a_preset_refuses_another_robot_and_never_guesses_a_camera():
    with pytest.raises(UserError, match="14 action and 14 state values, and this model has 7 and 8"):
        ClientAdapter(SPEC, ServeSettings(preset="aloha"))
    spec = make_spec(["hand", "image"])
    with pytest.raises(UserError, match="--cameras must give"):
        ClientAdapter(spec, ServeSettings(preset="libero"))
    adapter = ClientAdapter(spec, ServeSettings(preset="libero", cameras="wrist_image,image"))
    front, wrist = GOOD["images"].values()
    images = adapter.observation({"observation/image": front, "observation/wrist_image": wrist, "prompt": ""}).images
    assert images["hand"] is wrist and images["image"] is front


def test_the_libero_preset_ignores_other_cameras_and_no_other_key():
    adapter, frame = ClientAdapter(SPEC, ServeSettings(preset="libero")), GOOD["images"][CAMERAS[0]]
    message = {f"observation/{name}": frame for name in ("image", "wrist_image", "side_image")} | {"prompt": "go"}
    assert list(adapter.observation(message).images) == CAMERAS
    with pytest.raises(UserError, match="unknown key `num_steps`"):
        adapter.observation(message | {"num_steps": 5})


def test_alohas_options_need_its_preset(model, capsys, monkeypatch):
    monkeypatch.setattr("wamkit.pipeline.inference.server._bind", lambda *_: pytest.fail("it would have listened"))
    assert main(["serve", str(model), "--camera-size", "720", "1280"]) == 1
    assert "is for --preset aloha or droid" in capsys.readouterr().err
    assert main(["serve", str(model), "--preset=droid", "--reset-pose", *"000000"]) == 1
    assert "--reset-pose is for --preset aloha" in capsys.readouterr().err


def test_torch_noise_is_that_of_the_released_evaluation(policy):
    with serving(policy) as url, closing(RemotePolicy(url)) as remote:
        with patch("wamkit.pipeline.inference.action_sampler.denoise", wraps=denoise) as sampler:
            remote.infer(REQUEST | {"seed": 42, "noise": "torch"})
        video, action = sampler.call_args.args[4:6]
    assert torch.equal(video, torch.randn(1, 48, 3, 2, 4, generator=torch.Generator().manual_seed(42))[:, :, 1:])
    assert torch.equal(action, torch.randn(1, 32, 7, generator=torch.Generator().manual_seed(42)))


@pytest.mark.parametrize("size", [(720, 1280), (640, 480), (300, 300)])
def test_only_the_bars_that_the_aloha_client_added_are_cut(tmp_path, size):
    policy, seen = Policy.from_pretrained(make_model(tmp_path, make_spec(["cam_high"], 14, 14))), []
    prepare = policy.prepare
    frame = np.full((*size, 3), 200, np.uint8)
    frame[: size[0] // 2] = 0  # a dark scene is no bar
    with serving(policy, preset="aloha", prompt="go", camera_size=size) as url:
        policy.prepare = lambda observation: seen.append(observation) or prepare(observation)
        drive(openpi_robots.aloha, url, tmp_path, state=np.zeros(14), cam_high=frame)
    picture = seen[0].images["cam_high"]
    assert picture.shape[:2] == tuple(side * 224 // max(size) for side in size)
    assert (picture[-1] == 200).all() and (picture[0] == 0).all()


@pytest.mark.parametrize(("size", "warnings"), [((480, 640), 0), ((720, 1280), 1), ((640, 480), 1)])
def test_bars_that_remain_are_reported_once(caplog, size, warnings):
    adapter = ClientAdapter(make_spec(["cam_high"], 14, 14), ServeSettings(preset="aloha", prompt="go"))
    padded = np.zeros((224, 224, 3), np.uint8)
    padded[picture_box(size, (224, 224))] = 200
    for _ in range(2):
        adapter.observation({"images": {"cam_high": padded.transpose(2, 0, 1)}})
    assert caplog.text.count("--camera-size") == warnings


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    assert main(["bench", "server", "--requests", "5"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert 0 < figures["added_ms"]["median"] < figures["round_trip_ms"]["median"]
