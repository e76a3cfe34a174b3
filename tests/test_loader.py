"""Batches, and the processes that make them."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
from made_shards import INPUTS, add_source, embedding, plan, window, write_text
from servers import wait_for
from torch.utils._pytree import tree_leaves

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError
from wamkit.configs.model import Architecture
from wamkit.configs.system import storage
from wamkit.configs.system.signals import STOP_SIGNALS
from wamkit.data_prep import shards
from wamkit.launchers.cli import main
from wamkit.pipeline.data.batches import training_batches, validation_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.model.flow import draw_noise

DEMOS = [("a", 40), ("b", 5), ("a", 9), ("c", 6)]
CLIPS = [("d", 7), ("", 4)]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    add_source(folder, "demos", DEMOS, mark=1)
    add_source(folder, "clips", CLIPS, mark=2, actions=False, state=False, tiles=(True, False))
    return str(folder)


def batches(url, numbers, workers=0, **values):
    data = TrainingData(DataSettings(shards=str(url), workers=workers, **values), 3)
    return training_batches(data, data.spec(Architecture()), 3, numbers, pin=False)


def places(batch):
    return [tuple(place) for place in batch.latents[:, :3, 0, 0, 0].int().tolist()]


def equal(got, want):
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return all(a is b or (a.dtype == b.dtype and torch.equal(a, b)) for a, b in pairs)


def workers_of(process):
    return [child for child in process.children() if "pipeline.data.worker" in " ".join(child.cmdline())]


def test_every_field_of_a_batch(url):
    values = {"zero_pad_actions": [2], "video_only": "c", "normalization": "meanstd"}
    scaling = TrainingData(DataSettings(shards=url, **values), 3).scaling()
    action, state = Normalizer(scaling.action, "meanstd"), Normalizer(scaling.state, "meanstd")
    before = torch.get_rng_state()
    ((batch, noise),) = batches(url, [range(71)], **values)
    assert torch.equal(before, torch.get_rng_state())
    assert len(set(places(batch))) == 71 and batch.latents.dtype == batch.conditions.text.dtype == torch.bfloat16
    assert equal(noise, draw_noise(Architecture(), batch, 3, range(71)))
    for row, (mark, episode, frame) in enumerate(places(batch)):
        task, frames = (DEMOS if mark == 1 else CLIPS)[episode]
        stored, is_demo = window(mark, episode, frame, frames), mark == 1 and task != "c"
        assert torch.equal(batch.frame_is_pad[row], stored["frame_is_pad"])
        assert batch.visible[row].tolist() == [[True, True, mark == 1, mark == 1]] * 2
        assert (batch.has_actions[row], batch.conditions.has_state[row]) == (is_demo, mark == 1)
        stored["actions"][stored["action_is_pad"], 2] = 0
        assert torch.equal(batch.actions[row], action.normalize(stored["actions"]) * is_demo)
        assert torch.equal(batch.action_is_pad[row], stored["action_is_pad"] & is_demo)
        assert torch.equal(batch.conditions.state[row], state.normalize(stored["state"]) * (mark == 1))
        want = embedding(mark, (["a", "b", "c"] if mark == 1 else ["d", ""]).index(task))
        text = batch.conditions.text[batch.conditions.text_index[row]]
        assert torch.equal(text[: len(want)], want) and len(text) == 8 and not text[len(want) :].any()


@pytest.mark.parametrize(("ranks", "micro"), [(1, 71), (3, 4), (8, 1)])
def test_samples_and_noise_do_not_depend_on_ranks_micro_batch_or_where_a_run_resumed(url, ranks, micro):
    ((whole, noise),) = batches(url, [range(300)])
    assert len(set(places(whole)[71:142])) == 71
    for rank in range(ranks):
        numbers = [range(n, n + micro) for n in range(50 + rank * micro, 200, ranks * micro)]
        for span, (batch, drawn) in zip(numbers, batches(url, numbers), strict=True):
            rows = slice(span.start, span.stop)
            assert equal(
                [batch[:-1], drawn.tensors()], [[t[rows] for t in whole[:-1]], [t[rows] for t in noise.tensors()]]
            )


def test_validation_is_fixed_and_apart_from_training(url):
    def validation(seed):
        data = TrainingData(DataSettings(shards=url, validation_share=0.1, split_seed=3), seed)
        return next(validation_batches(data, data.spec(Architecture()), [range(data.validation_size())]))

    assert equal(validation(0), validation(1))
    held = places(validation(0)[0])
    ((training, _),) = batches(url, [range(71)], validation_share=0.1)
    assert held != sorted(held) and len({*held, *places(training)}) == 71 and not set(held) & set(places(training))


@pytest.mark.parametrize("mode", ["minmax", "meanstd"])
def test_a_nearly_constant_action_gives_bounded_targets(tmp_path, mode):
    url, source = str(tmp_path), plan("demos", 1, state=False)
    actions = np.full((200, 3), [0.7, 1000, 0], np.float32)
    actions[9, 0] += 1e-6
    shards.claim(url, {})
    write_text(url, source, ["a"])
    with shards.WindowWriter(url, source, 0) as part:
        part.begin(shards.EpisodeRecord(0, "0", "a"), 200, actions)
        for frame in (0, 190):
            stored = window(0, 0, frame, 200, state=False)
            part.add(frame, "a", 0, stored | {"actions": torch.from_numpy(actions[:32])})
        part.close()()
    shards.commit(url, INPUTS.model_copy(update={"state_dim": 0}), [source])
    # A padded delta of 0 lies a thousand units from a value that never varies.
    ((batch, _),) = batches(url, [range(2)], normalization=mode, zero_pad_actions=[1])
    assert batch.actions.abs().max() <= 5 and not batch.actions[..., 2].any()
    assert batch.conditions.state.shape == (2, 0)


class Endless:
    def __len__(self):
        return 10**15

    def __getitem__(self, index):
        return range(5 * index, 5 * index + 5)


def test_workers_give_the_same_batches_and_end_with_the_generator(url):
    with closing(batches(url, Endless(), workers=2)) as theirs:
        assert all(equal(next(theirs), ours) for ours in batches(url, [Endless()[n] for n in range(40)]))
        assert len(workers_of(psutil.Process())) == 2
    assert workers_of(psutil.Process()) == []


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs CUDA")
def test_workers_deliver_into_pinned_memory(url):
    data = TrainingData(DataSettings(shards=url, workers=1), 3)
    (pinned,) = training_batches(data, data.spec(Architecture()), 3, [range(8)], pin=True)
    assert all(tensor.is_pinned() for tensor in tree_leaves(pinned))
    assert equal(pinned, next(batches(url, [range(8)])))


def test_a_dead_worker_is_reported(url):
    with closing(batches(url, Endless(), workers=1)) as theirs, pytest.raises(UserError, match="was killed"):
        next(theirs)
        workers_of(psutil.Process())[0].kill()
        for _ in range(100):
            next(theirs)


def test_damage_found_by_a_worker_reaches_the_caller_in_short(tmp_path):
    add_source(tmp_path, "demos", DEMOS[:1], state=False)
    tar = next(tmp_path.glob("shards/*/*.tar"))
    tar.write_bytes(tar.read_bytes()[:-9000])
    with pytest.raises(UserError, match=f"^{tar} is damaged: it ends before") as error:
        list(batches(tmp_path, [range(n, n + 1) for n in range(40)], workers=1))
    assert len(str(error.value).splitlines()) == 2 and workers_of(psutil.Process()) == []


TRAINER = """
import signal, sys
from wamkit.configs.data import DataSettings
from wamkit.configs.model import Architecture
from wamkit.configs.system.signals import STOP_SIGNALS
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData

data = TrainingData(DataSettings(shards=sys.argv[1], workers=1), 0)
batches = training_batches(data, data.spec(Architecture()), 0, [range(16)] * 1000, False)
for number in STOP_SIGNALS:
    signal.signal(number, lambda *_: None)
while input():
    print(len([next(batches) for _ in range(20)]), flush=True)
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_workers_outlast_stop_signals_but_not_the_trainer(url, ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TRAINER, url], start_new_session=True, **pipes) as trainer:
        try:
            for _ in range(2):  # the first time, the worker has only just begun to load
                print("go", file=trainer.stdin, flush=True)
                (worker,) = wait_for(lambda: workers_of(psutil.Process(trainer.pid)))
                for number in STOP_SIGNALS:
                    os.killpg(trainer.pid, number)
                assert trainer.stdout.readline() == "20\n"
            if ending == "exit":
                print(file=trainer.stdin, flush=True)  # with the generator still open
                assert trainer.wait(60) == 0
        finally:
            trainer.kill()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 30)


@pytest.mark.slow
def test_the_benchmark_reads_through_a_slow_s3_and_tidies_up(s3, capsys):
    options = ["--at", s3, "--latency-ms", "50", "--concurrency", "2", "--batch", "2", "--seconds", "0.5"]
    assert main(["bench", "loader", *options, "--windows", "1000000", "--instructions", "50000", "--robots", "3"]) == 0
    figures = json.loads(capsys.readouterr().out)
    # Two requests a window and two at a time allow 20 a second; prefetching can add a few.
    assert figures["windows"] == 1_000_000 and 0 < figures["windows_per_second"] < 40
    assert figures["robots"] == 3 and storage.locate(s3)[0].du(s3) == 0
