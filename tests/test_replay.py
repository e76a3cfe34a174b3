import json
from types import SimpleNamespace

import av
import numpy as np
import pytest
from made_models import make_model, make_spec
from matplotlib.figure import Figure
from PIL import Image
from support import DATA

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import Statistics
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.inference.replay import RecordedEpisode, ReplayPolicy, replay
from wamkit.pipeline.inference.replay_future import LABEL_HEIGHT, compare_future
from wamkit.pipeline.inference.server import Server

COLOURS = str(DATA / "colours_v30")
INFO = json.loads((DATA / "colours_v30/meta/info.json").read_text())
ACTION_DIM, STATE_DIM = (INFO["features"][name]["shape"][0] for name in ("action", "observation.state"))


def colours_spec(**inputs):
    """Of a model that has seen this set's states, which are colours."""
    spec = make_spec(action_dim=ACTION_DIM, state_dim=STATE_DIM, inputs={"fps": INFO["fps"], **inputs})
    state = Statistics(min=[0] * 3, max=[255] * 3, mean=[128] * 3, std=[64] * 3)
    return spec.model_copy(update={"scaling": spec.scaling.model_copy(update={"state": state})})


def test_predictions_line_up_with_the_frames_that_they_were_made_from():
    """In this set, an action is the front camera's colour, the episode and the frame."""

    def act(images, state, instruction, seed):
        chunk = np.zeros((32, ACTION_DIM))
        chunk[:, :3], chunk[:, -1] = images["front"].mean((0, 1)), seed + np.arange(32)
        return chunk

    actor = ReplayPolicy(act, ["front"], INFO["fps"], ACTION_DIM, STATE_DIM, 32)
    result = replay(actor, RecordedEpisode(actor, COLOURS, PrepareSettings(), 2), 7)
    assert (result.recorded[:, 3] == 2).all()
    np.testing.assert_allclose(result.predicted[::7, :3], result.recorded[::7, :3], atol=4)
    assert result.errors()[-1]["max_error"] == 0 and result.errors()[3]["rms_error"] == 2


@pytest.mark.parametrize(
    ("change", "episode", "message"),
    [
        ({"action_dim": 14}, 0, "replay demos of the robot"),
        ({"fps": 7}, 0, "acts at 7$"),
        ({"cameras": ["top"]}, 0, "no colour camera top"),
        ({}, 99, "no episode 99"),
    ],
)
def test_a_recording_that_does_not_fit_is_refused(change, episode, message):
    actor = ReplayPolicy(None, ["front"], INFO["fps"], ACTION_DIM, STATE_DIM, 32)._replace(**change)
    with pytest.raises(UserError, match=message):
        RecordedEpisode(actor, COLOURS, PrepareSettings(), episode)


def test_a_model_and_its_server_replay_alike(tmp_path, capsys):
    spec = colours_spec()
    model, server, errors = make_model(tmp_path, spec), Server(spec, ServeSettings(port=0)), []
    with server.running(Policy.from_pretrained(model)):
        for name in (str(model), server.url):
            assert main(["replay", name, COLOURS, "--out", str(tmp_path / "plot.png"), "--json"]) == 0
            errors.append(json.loads(capsys.readouterr().out)["actions"])
    assert errors[0] == errors[1] and len(errors[0]) == ACTION_DIM
    assert Image.open(tmp_path / "plot.png").width > 500


def test_names_reach_the_card_and_the_plot_and_order_the_recording(tmp_path, capsys, monkeypatch):
    names = {"action_names": ["frame", "episode", "red", "green", "blue"], "state_names": ["x", "y", "z"]}
    model = make_model(tmp_path, colours_spec(**names))
    assert "| Action values | frame, episode, red, green, blue |" in (model / "README.md").read_text()
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (drawn.append(figure), path.touch()))
    words = ["replay", str(model), COLOURS, "--out", str(tmp_path / "plot.png"), "--replan=32"]
    assert main([*words, "prepare.action_names=red,green,blue,episode,frame"]) == 0
    panel = drawn[0].axes[0]
    assert panel.get_title("left") == "frame" and panel.lines[0].get_ydata()[:3].tolist() == [0, 1, 2]
    assert main([*words, "prepare.state_names=a,b,c"]) == 1
    assert "those of the model are x, y, z" in capsys.readouterr().err


@pytest.mark.parametrize("replan", [1, 3, 11])
def test_imagined_frames_line_up_with_the_real_ones(replan):
    """The policy foresees the recorded colours, but makes them 20 levels too bright or too dark."""
    actor = ReplayPolicy(None, ["front"], INFO["fps"], ACTION_DIM, STATE_DIM, 32)
    episode = RecordedEpisode(actor, COLOURS, PrepareSettings(), 0)
    colours = np.array([seen["front"].mean((0, 1)) for seen, *_ in episode.observations(range(episode.length), "")])
    guesses = np.where(colours < 128, colours + 20, colours - 20).round().astype(np.uint8)

    def imagine(images, state, instruction, seed):
        foreseen = guesses.take(seed + 2 * np.arange(5), axis=0, mode="clip")
        return None, np.tile(foreseen[:, None, None], (1, 32, 32, 1))

    spec = make_spec(["front"], inputs={"video_frames": 5, "frame_stride": 2})
    future = compare_future(SimpleNamespace(spec=spec, imagine=imagine), episode, replan)
    starts = np.arange(0, episode.length - 8, replan)
    repeated = np.square(colours[starts + 8] - colours[starts]).mean()
    expected = {"windows": len(starts), "last_frame_mse": 400, "repeated_frame_mse": repeated}
    assert len(starts) > 1 and future.errors() == pytest.approx(expected, rel=0.02)

    # The video has each window that begins once the one before has ended, as far as the episode goes.
    shown = range(0, episode.length, {1: 8, 3: 9, 11: 11}[replan])
    steps = [step for start in shown for step in range(start, start + 9, 2) if step < episode.length]
    pictures = np.array(future.frames)[:, LABEL_HEIGHT:]
    np.testing.assert_allclose(pictures[:, :, :32].mean((1, 2)), colours[steps], atol=1)
    np.testing.assert_array_equal(pictures[:, :, 32:].mean((1, 2)), guesses[steps])


def test_the_future_is_written_as_a_video_and_leaves_the_actions_as_they_are(tmp_path, capsys):
    words = ["replay", str(make_model(tmp_path, colours_spec())), COLOURS, "--json"]
    reports = []
    for option, name in [("--out", "plot.png"), ("--video", "future.mp4"), ("--video", "future.gif")]:
        assert main([*words, option, str(tmp_path / name)]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    plain, mp4, gif = reports
    assert mp4 == gif == plain | {"future": mp4["future"]} and mp4["future"]["last_frame_mse"] > 0
    with av.open(tmp_path / "future.mp4") as video, Image.open(tmp_path / "future.gif") as animation:
        sizes = [(frame.width, frame.height) for frame in video.decode(video=0)]
        assert sizes == [animation.size] * animation.n_frames
    assert len(sizes) >= 9 and sizes[0] == (2 * 64, 32 + LABEL_HEIGHT)


def test_an_episode_shorter_than_a_window_has_a_video_and_no_score(tmp_path, capsys):
    model = make_model(tmp_path, colours_spec())
    assert main(["replay", str(model), COLOURS, "--episode=2", f"--video={tmp_path / 'future.mp4'}"]) == 0
    assert "shorter than a window" in capsys.readouterr().out and (tmp_path / "future.mp4").exists()


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("model", [], "give --out"),
        ("model", ["--video=future.avi"], "should end in .mp4 or .gif"),
        ("server", ["--video=future.mp4"], "a server sends only actions"),
    ],
)
def test_an_output_that_cannot_be_made_is_refused(tmp_path, capsys, monkeypatch, model, words, message):
    monkeypatch.chdir(tmp_path)
    spec = colours_spec()
    folder, server = make_model(tmp_path, spec), Server(spec, ServeSettings(port=0))
    with server.running(Policy.from_pretrained(folder)):
        assert main(["replay", server.url if model == "server" else str(folder), COLOURS, *words]) == 1
    assert message in capsys.readouterr().err
