"""What the index records about each episode: when the robot moves, and its success flags."""

import json

import h5py
import numpy as np
import pytest
from made_sources import edit_table, run, table_of, write_lerobot, write_lines

from wamkit.data_prep.motion import find_motion
from wamkit.data_prep.shards.verify import find_damage
from wamkit.data_prep.sources import EpisodeRows
from wamkit.data_prep.sources.health import Profile

FRAMES = np.arange(100)
REACH = np.clip((FRAMES - 20) / 40, 0, 1)  # The actions of frames 20 to 59 move the arm.
REST = np.zeros(100)


def motion(actions, states=None):
    arrays = [None if values is None else np.stack(values, 1).astype(np.float32) for values in (actions, states)]
    return find_motion(EpisodeRows("", [""] * 100, *arrays), {"action": Profile(), "state": Profile()})


@pytest.mark.parametrize(
    ("actions", "states", "expected"),
    [
        ([REACH], [REACH, REST], (20, 60)),
        ([REACH, FRAMES >= 80], [REACH], (20, 81)),
        ([REACH], [180 * REACH, 0.04 * (FRAMES > 98)], (20, 100)),
        ([np.r_[REACH[1:], 1], REST + 2], None, (20, 60)),
        ([(FRAMES < 50) * 0.1 + (FRAMES // 10 == 4) * 0.1, REST, FRAMES >= 70], None, (0, 71)),
        ([REST], [REST], (0, 100)),
        (None, [REACH], (0, 100)),
    ],
    ids=["state", "gripper command", "small gripper", "targets", "steady deltas", "still", "video"],
)
def test_motion(actions, states, expected):
    assert motion(actions, states) == expected


def test_noise_is_not_motion_and_jerky_motion_is():
    for seed in range(50):
        noise = np.random.default_rng(seed).normal(0, 1e-3, (3, 100))
        start, stop = motion([REACH], [REACH + noise[0], noise[1], noise[2].round(3)])
        assert 19 <= start <= 21 and 59 <= stop <= 61, seed
        assert motion([noise[0], FRAMES > 50], [1000 * noise[0]])[1] > 95


def test_lerobot_flags_and_motion_reach_the_index(tmp_path):
    demos = write_lerobot(tmp_path / "demos", [6, 6, 6])
    for number in range(3):
        columns = {"next.success": [False] * 5 + [number == 1], "next.reward": [number - 0.5] * 6, "load": [number] * 6}
        edit_table(table_of(demos, number), **columns, **{"observation.state": [[x] for x in (0, 0, 1, 2, 2, 2)]})
    records = map(json.loads, (demos / "meta/episodes.jsonl").read_text().splitlines())
    write_lines(demos / "meta/episodes.jsonl", [r | {"is_success": r["episode_index"] == 0} for r in records])
    shard_set = run(demos, tmp_path / "out")
    index = shard_set.index(0)
    assert {name: index.episode_flags(name).tolist() for name in index.flag_columns} == {
        "is_success": [True, False, False],
        "next.reward": [False, True, True],
        "next.success": [False, True, False],
    }
    assert index.episode_flags("load") is None
    assert [frames.tolist() for frames in index.motion()] == [[1] * 3, [3] * 3]
    (facts,) = tmp_path.glob("out/index/*/facts.json")
    facts.write_text(facts.read_text().replace("true", "false"))
    assert "facts.json is damaged" in find_damage(shard_set)[0]


def test_hdf5_flags_are_columns_or_attributes(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["observations/images/top"] = np.full((3, 32, 32, 3), 50 + 50 * number, np.uint8)
            file["action"] = file["observations/qpos"] = np.full((3, 2), number, np.float32)
            file["rewards"] = [0, 0, 4 * number]
            file.attrs.update(success=number == 0, operator="ada", seed=7)
    index = run(tmp_path, tmp_path / "out", "prepare.instruction=wave", "prepare.fps=50").index(0)
    flags = {name: index.episode_flags(name).tolist() for name in index.flag_columns}
    assert flags == {"rewards": [False, True], "success": [True, False]}
