import tarfile

import numpy as np
import pytest
import torch
from made_sources import run, stored_files, windows, write_lerobot

from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.spec import Tile
from wamkit.data_prep.augment import Augmenter
from wamkit.data_prep.shards import Source
from wamkit.data_prep.shards.dataset import Dataset
from wamkit.data_prep.shards.summary import summarize
from wamkit.data_prep.windows import FrameBlock
from wamkit.launchers.cli import main
from wamkit.pipeline.data.paper_protocol import released_moments

AUGMENTED = ["prepare.augment=true", "prepare.copies=3"]
TILES = [Tile(camera=name, height=64, width=128, top=64 * row) for row, name in enumerate(["front", "wrist", "side"])]


class Pixels:
    """In place of a VAE."""

    device = torch.device("cpu")

    def encode_windows(self, frames, windows):
        return frames[windows]


def augmented(image, name="demos", episode=0):
    """Returns 40 copies [40, 5, 3, 192, 128] of a window whose frames are all `image`. The last tile has no camera."""
    sizes = {"action_dim": 0, "state_dim": 0, "window_parts": 1, "text_parts": 1}
    details = {"reading": {"augment": True, "copies": 40}}
    source = Source(name=name, fingerprint="", tiles=(True, True, False), details=details, **sizes)
    block = FrameBlock(np.array([1]), image[None], torch.zeros(1, 5, dtype=torch.long))
    return Augmenter(source, TILES, {"front": "top", "wrist": "eye_in_hand"}).encode(Pixels(), block, episode)


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("augment") / "demos", [41, 7])


def test_a_flat_colour_stays_flat_and_keeps_its_hue_and_an_empty_tile_is_untouched():
    image = torch.tensor([150, 110, 90], dtype=torch.uint8)[:, None, None].repeat(1, 192, 128)
    copies = augmented(image).float()
    assert (copies == copies[:, :1]).all()
    assert (copies[..., 128:, :] == image[:, 128:]).all()
    front, wrist = copies[:, 0, :, :64].flatten(2), copies[:, 0, :, 64:128].flatten(2)
    assert (front.amax(2) - front.amin(2)).max() <= 1  # so no corner is black
    red, green, blue = front[..., 0].T
    assert ((red - green) - 2 * (green - blue)).abs().max() <= 3
    assert green.std() > 10 and (red - blue).std() > 10
    assert not torch.equal(front, wrist)


def test_only_cameras_off_the_wrist_move_and_by_no_more_than_the_limits():
    image = torch.full((3, 192, 128), 100, dtype=torch.uint8)
    for top in (0, 64):
        image[:, top + 30 : top + 34, 22:26] = image[:, top + 30 : top + 34, 102:106] = 180
    copies = augmented(image)[:, 0, 0].float()
    marks = (copies - copies[:, :, :1]).numpy()

    def centre(patch):
        return np.array([(patch * grid).sum((1, 2)) for grid in np.indices(patch.shape[1:])]) / patch.sum((1, 2))

    assert (centre(marks[:, 64:128, :64]).T == [31.5, 23.5]).all()
    left, right = centre(marks[:, :64, :64]), centre(marks[:, :64, 64:]) + np.array([[0], [64]])
    down, across = right - left
    np.testing.assert_allclose(np.hypot(down, across), 80 / 0.95, atol=0.3)
    assert 4 < np.abs(np.degrees(np.arctan2(down, across))).max() < 5.2
    assert 2 < np.abs((left + right)[1] / 2 - 63.5).max() < 3.7


def test_the_draws_depend_on_the_source_and_the_episode():
    image = torch.full((3, 192, 128), 100, dtype=torch.uint8)
    first = augmented(image)
    assert not torch.equal(first, augmented(image, name="other"))
    assert not torch.equal(first, augmented(image, episode=1))


def test_copies_differ_only_in_their_latents_and_are_counted_once(demos, tmp_path):
    plain = run(demos, tmp_path / "plain", "prepare.stride=2")
    shards = run(demos, tmp_path / "copies", "prepare.stride=2", *AUGMENTED)
    originals, rows = windows(plain), windows(shards)
    assert len(rows) == 3 * len(originals)
    for number, (row, item) in enumerate(zip(rows, Dataset(shards.url), strict=True)):
        original = originals[number // 3]
        is_clean = number % 3 == 0 and row["frame"] % 16 == 0
        assert torch.equal(row["latents"], original["latents"]) == is_clean
        assert (row["copy"], row["is_augmented"]) == (item["copy"], item["is_augmented"]) == (number % 3, not is_clean)
        assert all(np.array_equal(row[key], original[key]) for key in original.keys() - {"latents"})
    before, after = summarize(plain), summarize(shards)
    assert all(before[key] == after[key] for key in ("episodes", "hours", "action", "state"))
    chosen = [np.ones(2, bool)]
    assert released_moments(shards, chosen, "action", 1) == released_moments(plain, chosen, "action", 1)
    (path,) = (tmp_path / "copies/shards").glob("*/*.tar")
    with tarfile.open(path) as tar:
        assert len(set(tar.getnames())) == 2 * len(rows)
    assert main(["inspect", shards.url, "--verify", f"--draw={tmp_path}/window.png", f"--window={len(rows) - 1}"]) == 0


def test_parts_and_processes_change_no_window(demos, tmp_path):
    whole = run(demos, tmp_path / "whole", *AUGMENTED)
    cut = run(demos, tmp_path / "cut", *AUGMENTED, "prepare.part_windows=20")
    assert np.array_equal(whole.indexes[0].windows["crc"], cut.indexes[0].windows["crc"])
    for share in [(1, 2), (0, 2)]:
        run(demos, tmp_path / "shared", *AUGMENTED, "prepare.part_windows=20", share=share)
    run(demos, tmp_path / "shared", *AUGMENTED, "prepare.part_windows=20")
    assert stored_files(tmp_path / "shared") == stored_files(tmp_path / "cut")


def test_an_episode_is_still_recognised_under_another_name(demos, tmp_path):
    run(demos, tmp_path / "out", *AUGMENTED)
    again = write_lerobot(tmp_path / "again", [41, 7, 9])
    with pytest.raises(UserError, match="episode 0"):
        run(again, tmp_path / "out", *AUGMENTED)


def test_settings_that_could_have_no_effect_are_refused(demos, tmp_path, small_run, capsys):
    with pytest.raises(UserError, match="identical windows"):
        run(demos, tmp_path / "out", "prepare.copies=2")
    for name, first, then in [("a", [], AUGMENTED), ("b", AUGMENTED, [])]:
        run(demos, tmp_path / name, *first)
        with pytest.raises(UserError, match=f"augment: {bool(first)} there, {bool(then)} now"):
            run(demos, tmp_path / name, *then)
    assert main(["train", *small_run, f"run.dir={tmp_path}/run", "prepare.augment=true"]) == 1
    assert "another prepare.augment" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["fastwam-libero", "simplewam-libero", "fastwam-robotwin", "simplewam-robotwin"])
def test_the_papers_presets_do_not_augment(preset):
    assert not load_settings(preset).prepare.augment
