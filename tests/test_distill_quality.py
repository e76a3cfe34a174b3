"""How good distilled models are. These tests print the figures of docs/distilling.md."""

import numpy as np
import pytest

import wamkit
from wamkit.launchers.cli import main

pytestmark = pytest.mark.slow

DRAWS = 1000
MAX_DELAY = 3
SPEED = 0.9  # Each demo moves at 0.8 to 1 to one side.
IMAGES = {"front": np.full((32, 32, 3), 128, np.uint8)}


def teach_left_or_right(folder, seed):
    """Trains on demos that all look the same, of which half go left and half go right. Returns the model."""
    (folder / "demos").mkdir(parents=True)
    for number, speed in enumerate(np.linspace(0.8, 1, 32)):
        for side in (-1, 1):
            rows = {"actions": np.full((24, 1), side * speed), "states": np.zeros((24, 1))}
            np.savez(folder / f"demos/{number}_{side}.npz", images=[IMAGES["front"]] * 24, instruction="go", **rows)
    window = {"tile_height": 32, "tile_width": 32, "horizon": 8, "video_frames": 5, "frame_stride": 2, "text_len": 4}
    overrides = {
        "prepare": {"reader": "npz_reader:NpzReader", "trust_values": True, **window},
        "model": {"layers": 2, "heads": 2, "width": 32, "ffn": 32, "max_delay": MAX_DELAY},
        "train": {"steps": 1000, "action_draws": 4},
        "data": {"shards": folder / "shards", "validation_share": 0},
        "run": {"dir": folder / "teacher", "seed": seed},
    }
    settings = wamkit.load_settings("tiny", overrides)
    wamkit.prepare(folder / "demos", folder / "shards", settings)
    return wamkit.export(wamkit.train(settings).run_dir, folder / "teacher/model")


def sides(chunks):
    """Returns −1 or 1 for each chunk whose every action is within 0.3 of that side's mean, and else 0."""
    return sum(side * (np.abs(chunks - side * SPEED) < 0.3).all((1, 2)) for side in (-1, 1))


def measure(model, first_seed, **options):
    policy = wamkit.Policy.from_pretrained(model, **options)
    free = [wamkit.Observation(IMAGES, np.zeros(1), "go", first_seed + draw) for draw in range(DRAWS)]
    given = np.resize([-1, 1], DRAWS)
    led = [
        each._replace(prev_chunk_left_over=np.full((MAX_DELAY, 1), side * SPEED), inference_delay=1 + draw % MAX_DELAY)
        for draw, (each, side) in enumerate(zip(free, given, strict=True))
    ]
    chunks = policy.act_batch(free)
    return {
        "picks": float(np.mean(sides(chunks) != 0)),
        "left": float(np.mean(sides(chunks) == -1)),
        "right": float(np.mean(sides(chunks) == 1)),
        "follows": float(np.mean(sides(policy.act_batch(led)) == given)),
        "speed": float(np.abs(chunks).mean()),
    }


def test_with_two_right_answers_it_picks_one_where_an_untrained_step_gives_their_mean(tmp_path, capsys):
    seed = 1  # The presets were chosen on seed 0.
    teacher = teach_left_or_right(tmp_path, seed)
    words = [
        f"data.shards={tmp_path}/shards",
        f"run.dir={tmp_path}/student",
        f"run.seed={seed}",
        "train.global_batch=16",
    ]
    assert main(["distill", teacher, *words]) == 0
    figures = {
        "teacher": measure(teacher, seed * DRAWS),
        "one untrained step": measure(teacher, seed * DRAWS, action_steps=1),
        "distilled": measure(tmp_path / "student/model", seed * DRAWS),
    }
    with capsys.disabled():
        print(figures)
    assert figures["one untrained step"]["picks"] < 0.05 and figures["one untrained step"]["speed"] < SPEED / 3
    distilled = figures["distilled"]
    assert distilled["picks"] >= 0.9 and distilled["follows"] >= 0.98
    assert 0.4 <= distilled["left"] / distilled["picks"] <= 0.6
