import numpy as np
import pytest
from made_sources import CAMERA, colour, pictures, run, windows, write_lerobot
from scripted import scripted_server

from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.launchers.cli import main
from wamkit.launchers.workflows.evaluation import Evaluation
from wamkit.pipeline import Policy
from wamkit.pipeline.runtime.plan import assumed_inputs

ODD = ["prepare.horizon=7", "prepare.video_frames=13", "prepare.frame_stride=2", "prepare.text_len=12"]
ODD_WINDOW = {"horizon": 7, "video_frames": 13, "frame_stride": 2}


@pytest.fixture(scope="module")
def odd_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    return run(write_lerobot(folder / "demos", [30, 12, 9]), folder / "shards", *ODD)


def train(small_run, folder, *overrides):
    assert main(["train", *small_run, f"run.dir={folder}", "train.steps=2", *overrides]) == 0
    assert main(["export", str(folder), f"--out={folder}/model"]) == 0
    return str(folder / "model")


@pytest.mark.parametrize(("horizon", "frames", "stride"), [(32, 9, 4), (16, 5, 4), (50, 9, 7), (1, 9, 1)])
def test_an_unset_stride_spans_the_horizon(horizon, frames, stride):
    settings = load_settings("tiny", [f"prepare.horizon={horizon}", f"prepare.video_frames={frames}"])
    assert assumed_inputs(settings).window == {"horizon": horizon, "video_frames": frames, "frame_stride": stride}


@pytest.mark.parametrize(
    ("setting", "message"),
    [("video_frames=8", "use 5 or 9"), ("video_frames=1", "use 5 or 9"), ("horizon=0", "1"), ("horizon=2000", "1024")],
)
def test_an_impossible_window_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        load_settings("tiny", [f"prepare.{setting}"])


def test_an_odd_window_holds_the_right_frames_and_actions(odd_shards):
    for window in windows(odd_shards):
        length = [30, 12, 9][window["episode"]]
        frames = window["frame"] + 2 * np.arange(13)
        steps = window["frame"] + np.arange(7)
        assert window["frame_is_pad"].tolist() == (frames >= length).tolist()
        assert window["action_is_pad"].tolist() == (steps >= length).tolist()
        assert window["actions"][:, 1].tolist() == steps.clip(max=length - 1).tolist()
        colours = np.array([colour(window["episode"], frame) for frame in frames.clip(max=length - 1).tolist()])
        want = [colours[0], *colours[1:].reshape(3, 4, 3).mean(1)]
        np.testing.assert_allclose(pictures(window)[:, 8, 8], want, atol=8)


def test_the_sources_of_a_shard_set_share_their_window(odd_shards, small_run, tmp_path, capsys):
    with pytest.raises(UserError, match="horizon: 7 there, 32 now"):
        run(write_lerobot(tmp_path / "more", {5: 20}), odd_shards.url, "prepare.text_len=12")
    assert main(["train", *small_run, f"run.dir={tmp_path}/run", "prepare.horizon=7"]) == 1
    assert "another prepare.horizon" in capsys.readouterr().err


def test_an_odd_window_goes_from_training_to_acting_and_through_a_pt_file(odd_shards, small_run, tmp_path):
    model = train(small_run, tmp_path / "run", f"data.shards={odd_shards.url}", *ODD)
    policy = Policy.from_pretrained(model)
    observation = ({CAMERA: np.zeros((32, 32, 3), np.uint8)}, [-3.0], "task 0", 0)
    actions, video = policy.imagine(*observation)
    assert actions.shape == (7, 2) and video.shape == (13, 32, 32, 3)
    assert main(["export", model, f"--out={tmp_path}/pt", "--format=pt"]) == 0
    files = [f"{tmp_path}/pt/model.pt", f"--stats={tmp_path}/pt/dataset_stats.json"]
    assert main(["import", *files, f"--config={tmp_path}/pt/wamkit.yaml", f"--out={tmp_path}/back"]) == 0
    back = Policy.from_pretrained(tmp_path / "back")
    assert back.spec.inputs.window == ODD_WINDOW
    np.testing.assert_allclose(back.act(*observation), policy.act(*observation), atol=1e-4)
    assert Evaluation(model, "scripted:Line", str(tmp_path / "eval"), {}, False).benchmark.rules["replan"] == 7


def test_a_model_is_fine_tuned_to_another_window(odd_shards, small_run, tmp_path):
    usual = run(write_lerobot(tmp_path / "demos", [30, 12, 9]), tmp_path / "shards", "prepare.text_len=12")
    base = train(small_run, tmp_path / "base", f"data.shards={usual.url}", "model.future=queries")
    tuned = train(
        small_run, tmp_path / "tuned", f"data.shards={odd_shards.url}", "model.future=queries", f"model.init={base}"
    )
    assert read_model(tuned).spec.inputs.window == ODD_WINDOW


def test_replan_is_shortened_only_when_nobody_chose_it(tmp_path):
    with scripted_server(lambda _: np.ones((4, 1)), {"action_horizon": 4}) as url:
        assert Evaluation(url, "scripted:Line", str(tmp_path), {}, False).benchmark.rules["replan"] == 4
        for options, remedy in [({"replan": 10}, "--replan 4 or less"), ({"protocol": "paper"}, "out --protocol")]:
            with pytest.raises(UserError, match=remedy):
                Evaluation(url, "scripted:Line", str(tmp_path), options, False)
