"""A study's video stage: what it trains on, that the runs start from it, and how such a study goes on."""

import json
import re
import shutil

import pytest
from made_studies import small_study
from ranks import distance, tensors_of

from wamkit.checkpoints import store
from wamkit.configs.errors import UserError
from wamkit.configs.study import load_study
from wamkit.launchers.cli import main
from wamkit.launchers.slurm.chain import Chain
from wamkit.pipeline.study.plan import plan_study, read_plan, write_plan
from wamkit.pipeline.study.video_stage import warn_of_seen_video

STAGE = {"train.steps": 3, "train.lr": 0.01}
RUN = "runs/full/latent/seed-4"


def study_words(folder, shards, **changes):
    """The runs hardly move, so their weights show where they began."""
    study = {"video_stage": STAGE, "paradigms": ["latent"], "seeds": [4], "splits": {"full": {"train.lr": 1e-9}}}
    return ["study", small_study(folder, **study | changes), str(shards), f"--out={folder / 'out'}", "--only=train"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small_shards):
    folder = tmp_path_factory.mktemp("video-stage")
    assert main([*study_words(folder, small_shards), "--only=train,report"]) == 0
    return folder / "out"


@pytest.fixture
def moved(trained, tmp_path):
    """The study in another folder."""
    return shutil.copytree(trained, tmp_path / "out")


def test_the_runs_start_from_one_model_of_video_alone(trained):
    stage = store.read_run(str(trained / "video-stage"))
    assert (stage.steps, stage.spec.inputs.action_dim, stage.spec.architecture.row.p) == (3, 0, 0.5)
    assert stage.settings["run"]["seed"] == 4 and store.read_run(str(trained / RUN)).steps == 2
    video, tuned = tensors_of(trained / "video-stage"), tensors_of(trained / RUN)
    assert len(tuned) > len(video) and distance({name: tuned[name] for name in video}, video) < 1e-6
    assert "<code>train.steps=3</code>" in (trained / "report.html").read_text()


def test_settings_that_need_actions_reach_the_runs_and_not_the_stage(tmp_path):
    shared = {"train.action_draws": 2, "data.video_share": 0.1, "data.video_only": "a", "model.init": "base"}
    plan = plan_study(load_study(small_study(tmp_path, settings=shared, video_stage=STAGE)), ["train.steps=7"])
    found = [
        (each.train.action_draws, each.data.video_share, each.data.video_only, each.model.init, each.train.steps)
        for each in (plan.video_settings("out", "shards"), plan.settings(plan.all_cells()[0], "out", "shards"))
    ]
    assert found == [(1, None, ("all",), "base", 7), (2, 0.1, ("a",), "out/video-stage/model", 7)]


def test_the_stage_can_go_back_to_the_default_objective(tmp_path):
    shared = {"train.objective": "smooth:SmoothLoss", "train.objective_args": {"weight": 0.5}}
    stage = {"train.objective": "flow", "train.objective_args": {}}
    plan = plan_study(load_study(small_study(tmp_path, settings=shared, video_stage=stage)), [])
    train = plan.video_settings("out", "shards").train
    assert (train.objective, train.objective_args) == ("flow", {})


def test_the_command_line_cannot_change_what_the_stage_sees(tmp_path):
    study = load_study(small_study(tmp_path, video_stage={"data.held_out": ["a"]}))
    with pytest.raises(UserError, match="decides what the video stage sees"):
        plan_study(study, ["data.held_out=b"])


@pytest.mark.parametrize(("shared", "is_warned"), [({}, True), ({"data.split_seed": 0}, False)])
def test_a_later_seed_is_warned_that_the_stage_saw_its_validation_episodes(tmp_path, caplog, shared, is_warned):
    shared = shared | {"data.validation_share": 0.2}
    plan = plan_study(load_study(small_study(tmp_path, settings=shared, video_stage=STAGE, seeds=[4, 5])), [])
    last = plan.settings(plan.all_cells()[-1], "out", "shards")
    warn_of_seen_video(plan.video_settings("out", "shards"), {"full": last})
    assert ("validates on" in caplog.text) == is_warned


def test_a_moved_study_goes_on_without_training_the_stage_again(moved, small_shards, monkeypatch):
    begun = []
    monkeypatch.setattr("wamkit.launchers.workflows.study.run_command", lambda *words: begun.append(words))
    shutil.rmtree(moved / "video-stage/checkpoints")
    shutil.rmtree(moved / RUN / "model")
    assert main(study_words(moved.parent, small_shards)) == 0
    assert (moved / RUN / "model/config.json").exists() and not begun
    stored = read_plan(str(moved))
    assert main(["study", str(moved / "study.json"), str(small_shards), f"--out={moved}", "--only=train"]) == 0
    assert read_plan(str(moved)) == stored


@pytest.mark.parametrize(
    ("change", "deleted", "message"),
    [
        ({"video_stage": STAGE | {"train.steps": 4}}, [], "train.steps: 3 → 4"),
        ({"video_stage": None}, [], "video-stage/model → None"),
        ({"seeds": [5, 4]}, [], "run.seed: 4 → 5"),
        ({"seeds": [4, 5]}, ["model", "checkpoints"], "which is gone"),
        ({}, ["."], "which is gone"),
        ({"seeds": [5], "video_stage": STAGE | {"train.steps": 4}}, ["."], "which is gone"),
    ],
)
def test_runs_from_unlike_stages_never_share_a_table(moved, small_shards, capsys, change, deleted, message):
    for name in deleted:
        shutil.rmtree(moved / "video-stage" / name)
    assert main(study_words(moved.parent, small_shards, **change)) == 1
    assert message in capsys.readouterr().err


def test_a_stage_cannot_be_added_to_runs_that_began_without_one(moved, small_shards, capsys):
    shutil.rmtree(moved / "video-stage")
    run = store.read_run(str(moved / RUN))
    run.settings["model"]["init"] = None
    store.write_run(str(moved / RUN), run)
    assert main(study_words(moved.parent, small_shards)) == 1
    assert "model.init: None → " in capsys.readouterr().err


def test_a_study_stored_before_there_were_stages_opens(tmp_path):
    plan = plan_study(load_study(small_study(tmp_path)), [])
    write_plan(str(tmp_path), plan)
    stored = json.loads((tmp_path / "study.json").read_text())
    del stored["study"]["video_stage"]
    (tmp_path / "study.json").write_text(json.dumps(stored | {"format_version": 1}))
    assert read_plan(str(tmp_path)) == plan


def test_a_blank_stage_is_not_taken_for_none(tmp_path):
    (tmp_path / "study.yaml").write_text("video_stage:\nsplits: {full: {}}\ncolumns: {clean: full}")
    with pytest.raises(UserError, match="video_stage is blank"):
        load_study(str(tmp_path / "study.yaml"))


@pytest.mark.parametrize("is_kept_out", [False, True])
def test_a_failed_stage_stops_the_study_which_warns_of_held_out_video(
    tmp_path, small_shards, capsys, monkeypatch, is_kept_out
):
    monkeypatch.setattr("wamkit.launchers.workflows.study.run_command", lambda *_: False)
    held_out = {"data.held_out": ["push the red block"]}
    assert (
        main(
            study_words(tmp_path, small_shards, splits={"full": held_out}, video_stage=held_out if is_kept_out else {})
        )
        == 1
    )
    output = capsys.readouterr().err
    assert "since the video stage failed" in output and not (tmp_path / "out/runs").exists()
    assert ("holds out push the red block, but the video stage does not" in output) != is_kept_out


def test_on_slurm_the_runs_wait_for_the_stage(tmp_path, small_shards, monkeypatch):
    """Slurm's own handling of these dependencies is in test_slurm.py."""
    queued = []

    def submit(chain, dependency=None):
        chain.jobs = [f"{len(queued)}.{stage.name}" for stage in chain.stages]
        queued.append((re.sub(".*/out/", "", chain.settings.run.dir or ""), dependency))

    monkeypatch.setattr(Chain, "submit", submit)
    (tmp_path / "cluster.yaml").write_text(json.dumps({"gpus": 0, "jobs_dir": str(tmp_path / "jobs")}))
    assert main([*study_words(tmp_path, small_shards, seeds=[4, 5]), f"--cluster={tmp_path / 'cluster.yaml'}"]) == 0
    assert queued == [
        ("video-stage", None),
        (RUN, "afterok:0.export"),
        ("runs/full/latent/seed-5", "afterok:0.export"),
        ("", "afterany:0.export:1.export:2.export"),
    ]
