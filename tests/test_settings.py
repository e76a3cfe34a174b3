"""Settings, cluster files and the schedule."""

import math
from itertools import chain

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wamkit.configs.cluster import load_cluster
from wamkit.configs.errors import UserError
from wamkit.configs.files import PRESETS
from wamkit.configs.load import load_settings
from wamkit.configs.system import storage
from wamkit.pipeline.training.schedule import Batching, SampleNumbers, learning_rate, plan_batches, zero_stage


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_loads_and_survives_being_stored(preset, tmp_path):
    loaded = load_settings(preset)
    (tmp_path / "stored.yaml").write_text(loaded.model_dump_json(indent=1))
    assert load_settings(str(tmp_path / "stored.yaml")) == loaded


def test_overrides_beat_a_file_which_beats_what_it_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: libero\ntrain: {lr: 3e-4, global_batch: 64}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain.global_batch: 32\nrun:\n  seed: 4\nmodel:\n")
    got = load_settings(str(tmp_path / "mine.yaml"), ["run.seed=5", "train.steps=7", "run.dir=007", "model.init=null"])
    assert (got.train.lr, got.train.global_batch, got.run.seed, got.run.dir) == (3e-4, 32, 5, "007")
    assert (got.train.steps, got.train.epochs, got.model.init, len(got.prepare.tiles)) == (7, None, None, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("\r\nextends: tiny\r\nrun:\r\n  dir: läufe\r\n\r\n".encode(encoding))
    assert load_settings(str(tmp_path / "a.yaml")) == load_settings("tiny", ["run.dir=läufe"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.stpes=3"], "unknown setting train.stpes; did you mean train.steps?"),
        (["lr=0.1"], "did you mean train.lr?"),
        (["train.learning_rate=1"], "train.lr"),
        (["learning_rate=1"], "a key is SECTION.NAME"),
        (["Train.Steps=3"], "did you mean train.steps?"),
        (["train.steps"], "write key=value"),
        (["train.steps=many"], "train.steps='many'"),
        (["train.lr=nan"], "train.lr"),
        (["train.steps=3", "train.epochs=2"], "one of train.steps and train.epochs"),
        (["model.paradigm=fast"], "'simple', 'explicit' or 'latent'"),
        (["model.paradigm=latent", "model.video_steps=2"], "never sees the future"),
        (["parallel.tensor=5"], "parallel.tensor=5 does not divide model.heads=24; use 1, 2, 4, 8"),
        (["train.precision=fp8", "parallel.tensor=2"], "fp8 has no split layers"),
        (["train.precision=fp8", "model.lora_rank=4", "model.init=base"], "use bf16 with LoRA"),
        (["train.precision=fp8", "model.ffn=40"], "multiples of 16"),
        (["train.precision=fp8", "parallel.zero=0"], "float32 master weights"),
        (["model.init=null", "model.lora_rank=8"], "would freeze random weights"),
        (["parallel.zero=0"], "use 1, 2 or 3"),
        (["data.held_out=[a"], "not valid YAML"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(UserError) as error:
        load_settings("libero", words)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\ntrain:\n  steps: 2", "line 3: found duplicate key"),
        ("train:\n\tlr: 1", "line 2"),
        ("- a", "key: value"),
        ("extends: a.yaml", "extends itself"),
        ("extends: liberoo", "did you mean libero?"),
        ("#" * 2**21, "too large"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize(
    ("time", "minutes"), [("4:00:00", 240), ("90", 90), ("30:30", 30.5), ("2-12", 3600), ("1-00:30", 1470)]
)
def test_a_time_limit_is_read_as_slurm_reads_it(tmp_path, time, minutes):
    (tmp_path / "c.yaml").write_text(f"time: {time}")
    assert load_cluster(str(tmp_path / "c.yaml")).minutes == minutes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: gpu", "did you mean partition?"),
        ("time: 4h", "not a Slurm time"),
        ("time: 4:00", "write hours as 24:00:00"),
        ('account: "a\\nrm x"', "account"),
        ("sbatch: {ntasks_per_node: 8}", "ntasks-per-node is set by wamkit"),
    ],
)
def test_a_bad_cluster_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_cluster(str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("world", "words", "message"),
    [
        (3, [], "cannot be shared evenly by 3"),
        (3, ["parallel.tensor=2"], "does not divide the 3 processes"),
        (8, ["train.micro_batch=5"], "use 4, 2, 1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(world, words, message):
    with pytest.raises(UserError, match=message):
        plan_batches(load_settings("libero", words), world)


def test_the_micro_batch_follows_from_the_global_batch():
    assert plan_batches(load_settings("robotwin", ["parallel.tensor=2"]), 32) == Batching(16, 16, 4)
    assert plan_batches(load_settings("libero", ["train.global_batch=40"]), 2) == Batching(2, 10, 2)


@settings(derandomize=True, database=None, deadline=None)
@given(st.builds(Batching, *[st.integers(1, 6)] * 3), st.integers(0, 9))
def test_the_ranks_take_each_sample_of_a_step_once(batching, step):
    size = math.prod(batching)
    ranks = [SampleNumbers(batching, rank, step * size, 20 * size) for rank in range(batching.data_ranks)]
    taken = chain.from_iterable(numbers[i] for numbers in ranks for i in range(batching.accumulation))
    assert sorted(taken) == list(range(step * size, (step + 1) * size))


def test_the_rate_warms_up_then_follows_a_cosine():
    train = load_settings("libero").train
    assert [learning_rate(train, step, 200) for step in (1, 5, 10)] == pytest.approx([1e-5, 5e-5, 1e-4])
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-4)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 190, eta_min=1e-6)
    for step in range(11, 201):
        assert learning_rate(train, step, 200) == pytest.approx(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()


@pytest.mark.parametrize("url", ["s3:/bucket/run", "s3://"])
def test_a_mistyped_url_is_not_taken_for_a_folder(url):
    for use in (storage.absolute, storage.exists):
        with pytest.raises(UserError, match="s3://BUCKET"):
            use(url)


@pytest.mark.parametrize(
    ("words", "compiled"),
    [
        ([], True),
        (["parallel.tensor=2"], True),
        (["model.ffn=42"], False),
        (["model.ffn=8", "parallel.tensor=2"], False),
    ],
)
def test_blocks_are_compiled_on_a_gpu_where_that_works(words, compiled):
    assert [load_settings("libero", words).compiles_on(kind) for kind in ("cpu", "cuda")] == [False, compiled]


@pytest.mark.parametrize(
    ("world", "words", "stage"),
    [
        (1, [], 0),
        (2, [], 1),
        (2, ["parallel.tensor=2"], 1),
        (1, ["train.precision=bf16"], 1),
        (1, ["parallel.offload=true"], 1),
        (1, ["parallel.zero=3"], 3),
    ],
)
def test_zero_1_is_skipped_only_where_it_does_nothing(world, words, stage):
    settings = load_settings("tiny", words)
    assert zero_stage(settings, plan_batches(settings, world)) == stage
