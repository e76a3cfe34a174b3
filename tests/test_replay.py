import json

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
from wamkit.pipeline.inference.replay import ReplayPolicy, replay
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

    result = replay(
        ReplayPolicy(act, ["front"], INFO["fps"], ACTION_DIM, STATE_DIM, 32), COLOURS, PrepareSettings(), 2, 7
    )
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
        replay(actor, COLOURS, PrepareSettings(), episode, 10)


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
