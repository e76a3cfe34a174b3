import json
from fractions import Fraction

import av
import numpy as np
import pytest
from made_sources import (
    TOLERANCE,
    assert_shows,
    colour,
    cut_short,
    pictures,
    plain,
    run,
    windows,
    write_lerobot,
    write_video,
)
from PIL import Image
from support import DATA

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage

RED, GREEN, BLUE = (220, 30, 30), (30, 220, 30), (30, 30, 220)


@pytest.fixture
def clips(tmp_path):
    return tmp_path / "clips"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def numbered(count):
    return [plain(colour(0, frame), (64, 64)) for frame in range(count)]


def assert_resampled(shard_set, numbers):
    found = windows(shard_set)
    assert [window["frame"] for window in found] == list(range(len(numbers)))
    for window in found:
        assert_shows(window, [colour(0, number) for number in numbers])
        assert not {"actions", "state"} & window.keys()


@pytest.mark.parametrize(
    ("name", "video"),
    [
        ("a.MP4", {}),
        ("a.mkv", {}),
        ("a.mts", {"g": "10"}),
        ("a.avi", {"g": "10"}),
        ("b.avi", {"codec": "mjpeg", "pixels": "yuvj420p"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("ten_bit.mov", {"codec": "libx265", "pixels": "yuv420p10le", "x265-params": "log-level=0:keyint=12"}),
    ],
)
def test_clips_are_resampled_and_long_ones_are_cut_without_a_seam(clips, out, name, video):
    write_video(clips / name, numbered(90), 30, **video)
    (clips / f"._{name}").write_text("macOS")
    shard_set = run(clips, out, "prepare.fps=15", "prepare.part_windows=8")
    assert_resampled(shard_set, range(0, 90, 2))
    assert (shard_set.manifest.sources[0].episodes, shard_set.manifest.sources[0].source.window_parts) == (1, 6)


def test_a_clip_trimmed_without_encoding_again_starts_where_it_was_trimmed(clips, out, tmp_path):
    write_video(tmp_path / "whole.mp4", numbered(40))
    clips.mkdir()
    with av.open(str(tmp_path / "whole.mp4")) as whole, av.open(str(clips / "a.mov"), "w") as trimmed:
        stream = trimmed.add_stream_from_template(whole.streams.video[0])
        for packet in whole.demux():
            if packet.size:
                shift = int(Fraction(25, 30) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                trimmed.mux(packet)
    assert_resampled(run(clips, out, "prepare.part_windows=6"), range(25, 40))


def test_a_slow_clip_repeats_frames(clips, out):
    write_video(clips / "a.mp4", numbered(10), 10)
    assert_resampled(run(clips, out, "prepare.fps=30"), [min(9, round(n / 3)) for n in range(30)])


def test_a_variable_frame_rate_is_resampled_by_timestamp(clips, out):
    times = [0, 0.02, 0.09, 0.21, 0.24, 0.28, 0.73, 0.79, 0.9]
    write_video(clips / "a.mp4", numbered(len(times)), 10, times, bf="0")
    assert_resampled(run(clips, out, "prepare.fps=10"), [np.abs(np.array(times) - n / 10).argmin() for n in range(10)])


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_phone_video_is_upright_and_portrait_is_cropped(clips, out, rotation):
    upright = plain(BLUE, (128, 64))
    upright[32:64], upright[64:96] = RED, GREEN
    write_video(clips / "a.mov", [np.ascontiguousarray(np.rot90(upright, -rotation // 90))] * 2, rotation=rotation)
    picture = pictures(windows(run(clips, out))[0])[0]
    assert np.abs(picture[[5, 26], 16] - [RED, GREEN]).max() <= TOLERANCE


def test_clips_join_demos_in_the_tile_and_at_the_rate_of_the_robot(clips, out, tmp_path):
    write_video(clips / "a.mp4", [plain(RED)] * 10, 10)
    for folder, settings, want in [
        (out, [], [RED, [128] * 3]),
        (tmp_path / "wrist", ["prepare.sources={clips: {clip_camera: wrist}}"], [[128] * 3, RED]),
    ]:
        shard_set = run([clips, DATA / "colours_v21"], folder, "prepare.stride=10", *settings)
        assert (shard_set.manifest.inputs.fps, shard_set.manifest.sources[0].frames) == (30, 30)
        assert np.abs(pictures(windows(shard_set)[0])[0, 8, [8, 40]] - want).max() <= TOLERANCE


def test_demos_may_follow_clips(clips, out, tmp_path):
    write_video(clips / "a.mp4", numbered(4), Fraction(30000, 1001))
    run(clips, out, "prepare.cameras=front")
    inputs = run(write_lerobot(tmp_path / "demos", [3]), out).manifest.inputs
    assert (inputs.action_dim, inputs.state_dim) == (2, 1)


TABLES = {
    "metadata.csv": 'file_name,text\nsub/a.mp4,"öffne, bitte"\nb.mp4,\n',
    "Metadata.CSV": "\ufeffMy clips\r\n\r\nText; File Name\r\nöffne, bitte; sub\\a.MP4\r\n;\r\n",
    "metadata.jsonl": json.dumps({"file_name": "./sub/a.mp4", "text": "öffne, bitte"}) + "\n\n",
    "sub/metadata.csv": "file_name\ttext\tid\na.mp4\töffne, bitte\t7",
    "sub/a.txt": "öffne, bitte\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_instructions_are_read_as_people_save_them(clips, out, name, capsys):
    for clip in ("b.mp4", "sub/a.mp4"):
        write_video(clips / clip, numbered(1))
    (clips / name).write_bytes(TABLES[name].encode())
    assert [window["instruction"] for window in windows(run(clips, out))] == ["", "öffne, bitte"]
    assert "episodes without an instruction: 1" in capsys.readouterr().out
    given = windows(run(clips, out / "given", "prepare.instruction=wave"))
    assert [window["instruction"] for window in given] == ["wave", "öffne, bitte"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"file_name,text\na.mp4,pick it, then place it", "line 2: more cells than the header"),
        (b"file_name,caption\na.mp4,wave", "needs a header with the columns file_name, text"),
        (b"file_name,text\na.mp4,wave\na.mp4,point", "a second instruction"),
        (b"file_name,text\nc.mp4,wave", r"c\.mp4: the metadata lists it"),
        (b"file_name,text\n../a.mp4,wave", "leads outside"),
        ("file_name,text\na.mp4,öffne".encode("cp1252"), "not UTF-8"),
    ],
)
def test_doubtful_metadata_is_refused(clips, out, table, message):
    write_video(clips / "a.mp4", numbered(1))
    (clips / "metadata.csv").write_bytes(table)
    with pytest.raises(UserError, match=message):
        run(clips, out)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv"])
def test_a_clip_that_is_cut_short_is_named_or_skipped_whole(clips, out, name):
    write_video(clips / "a.mp4", numbered(5))
    write_video(clips / name, numbered(300))
    cut_short(clips / name, 0.7)
    with pytest.raises(UserError, match=f"{name}.*cut short"):
        run(clips, out, "prepare.part_windows=50")
    assert_resampled(run(clips, out, "prepare.part_windows=50", "prepare.skip_broken=true"), range(5))


def test_clips_at_several_rates_need_the_robots(clips, out):
    write_video(clips / "a.mp4", numbered(2), 30)
    write_video(clips / "b.mp4", numbered(2), 24)
    with pytest.raises(UserError, match=r"prepare\.fps"):
        run(clips, out)


def test_video_of_a_kind_that_is_not_read_is_named(clips, out, caplog):
    write_video(clips / "a.mp4", numbered(1))
    (clips / "b.MXF").write_text("video")
    run(clips, out)
    assert "left out b.MXF" in caplog.text


def test_a_name_that_is_not_utf8_is_refused_before_encoding(clips, out):
    write_video(clips / "a.mp4", numbered(1))
    (clips / "a.mp4").rename(clips / "caf\udce9.mp4")
    with pytest.raises(UserError, match=r"caf.*mp4' is not UTF-8"):
        run(clips, out)
    assert not out.exists()


def remux(source, target, matrix):
    target.parent.mkdir(exist_ok=True)
    with av.open(str(source)) as original, av.open(str(target), "w") as copy:
        stream = copy.add_stream_from_template(original.streams.video[0])
        a, b, c, d = (round(value * 2**16) for value in matrix)
        stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])
        for packet in original.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)


def test_every_turn_and_mirror_is_shown_as_a_player_shows_it(clips, out, tmp_path):
    shown = plain(0, (64, 64))
    shown[:32, :32], shown[:32, 32:], shown[32:, :32] = RED, GREEN, BLUE
    stored = {
        (1, 0, 0, 1): shown,
        (-1, 0, 0, 1): np.fliplr(shown),
        (1, 0, 0, -1): np.flipud(shown),
        (-1, 0, 0, -1): np.rot90(shown, 2),
        (0, 1, -1, 0): np.rot90(shown),
        (0, -1, 1, 0): np.rot90(shown, -1),
        (0, 1, 1, 0): shown.swapaxes(0, 1),
        (0, -1, -1, 0): np.rot90(shown, 2).swapaxes(0, 1),
    }
    for number, (matrix, image) in enumerate(stored.items()):
        write_video(tmp_path / "plain.mp4", [np.ascontiguousarray(image)])
        remux(tmp_path / "plain.mp4", clips / f"{number}.mp4", matrix)
    for matrix, window in zip(stored, windows(run(clips, out)), strict=True):
        assert np.abs(pictures(window)[0][[5, 5, 26], [5, 26, 5]] - [RED, GREEN, BLUE]).max() <= TOLERANCE, matrix
    remux(tmp_path / "plain.mp4", tmp_path / "tilted/a.mp4", (0.7, 0.7, -0.7, 0.7))
    with pytest.raises(UserError, match="not by a right angle"):
        run(tmp_path / "tilted", out)


def test_wide_pixels_are_not_taken_for_a_portrait(clips, out):
    image = plain(GREEN, (128, 64))
    image[:32] = RED
    write_video(clips / "a.mp4", [image], **{"x264-params": "sar=2/1"})
    assert np.abs(pictures(windows(run(clips, out))[0])[0, 2, 16] - RED).max() <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("meta_data/info.json", "{}", "LeRobot v1"),
        ("train/data.arrow", "", "Arrow"),
        ("1.0.0/demos-train.tfrecord-00000-of-00001", "", "RLDS"),
        ("frames.lance/data/0.lance", "", "Lance"),
        ("replay.zarr/data/action/0.0", "", "Zarr"),
        ("a.npz", "", "stored arrays"),
        ("a.csv", "time;joint_1\n0;0.25\n", "tables of numbers"),
        ("b.csv", "Arm log\n\ntime;joint_1\ns;rad\n0,5;0,25\n", "tables of numbers"),
        ("a.tsv", "0\t1.5\t-0.25\n", "tables of numbers"),
        ("a.json", json.dumps({"steps": [{"action": [0.1]}]}, indent=1), "tables of numbers"),
    ],
)
def test_demos_in_another_format_are_named_and_do_not_pass_for_clips(clips, out, name, content, kind):
    storage.write_bytes(f"{clips}/{name}", content.encode())
    with pytest.raises(UserError, match=name):
        run(clips, out)
    write_video(clips / "a.mp4", numbered(1))
    with pytest.raises(UserError, match=f"has videos and {kind}.*convert the demos"):
        run(clips, out)
    assert run(clips, out, "prepare.action=none").manifest.sources[0].windows == 1


def test_labels_and_notes_beside_clips_are_only_named(clips, out, capsys):
    write_video(clips / "a.mp4", numbered(1))
    (clips / "labels.csv").write_text("video,action\na.mp4,waving\n")
    (clips / "a.json").write_text(json.dumps({"action": "a hand waves", "seconds": 0.5}))
    run(clips, out)
    assert "files left out: a.json, labels.csv" in capsys.readouterr().out


def test_frames_may_be_resized_twice(clips, out, tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    write_video(clips / "a.mp4", [image], codec="libx264rgb", pixels="rgb24", crf="0")
    small = Image.fromarray(image).resize((8, 6), Image.Resampling.BILINEAR)
    write_video(tmp_path / "small/a.mp4", [np.array(small)], codec="libx264rgb", pixels="rgb24", crf="0")
    twice = pictures(windows(run(clips, out, "prepare.resize_first=6,8"))[0])
    assert np.abs(twice - pictures(windows(run(tmp_path / "small", tmp_path / "once"))[0])).max() <= 2
    with pytest.raises(UserError, match=r"resize_first: \[6, 8\] there, None now"):
        run(clips, out)
