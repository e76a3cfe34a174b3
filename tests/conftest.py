import ctypes.util
import gc
import logging
import os
from contextlib import suppress

import pytest
from servers import run_s3
from support import DATA, unavailable

from wamkit.configs.system.processes import exit_quickly

# No library may call out from a test.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
# The Hub client's connections overflow on a timeout of more than 24 days, which some machines set to mean "never".
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
# Tests run side by side, and equal bits need equal threads.
os.environ["OMP_NUM_THREADS"] = "1"
# With more ranks than cores, a gloo thread that wakes should not preempt the thread whose lock it needs.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# These files go first, longest first, so that no worker is left with a long one after the others have finished.
LONGEST = ["layouts", "slurm", "training", "study", "bench", "acting", "changed_sources", "training_extensions"]
LONGEST += ["training_controls", "prepare", "lost_work", "robotwin", "record", "source_lerobot", "source_values"]
LONGEST += [
    "source_clips",
    "fused",
    "eval",
    "storage_faults",
    "examples",
    "variants",
    "source_readers",
    "serve",
    "storage",
]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise go through all that the test files have imported.
    exit_quickly()


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Each workflow ends in a full collection, which should not go through the libraries that earlier files loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with run_s3(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_server, tmp_path):
    """An empty folder on a real S3 server."""
    return f"s3://wam/{tmp_path.name}"


@pytest.fixture(scope="session")
def osmesa():
    if not ctypes.util.find_library("OSMesa"):
        unavailable("libosmesa6 is not installed")


@pytest.fixture(autouse=True)
def fresh_logging():
    """The command line sends our log to the stderr of its day, which pytest closes after each test."""
    yield
    logger = logging.getLogger("wamkit")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def small_shards(tmp_path_factory):
    """Real shards, of two 32×32 cameras."""
    from wamkit.launchers.cli import main

    out = tmp_path_factory.mktemp("small") / "shards"
    sizes = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.text_len=12"]
    assert main(["prepare", str(DATA / "colours_v30"), f"--out={out}", *sizes]) == 0
    return out


@pytest.fixture(scope="session")
def small_run(small_shards):
    """Settings under which a step takes milliseconds. The odd sizes do not divide among ranks."""
    sizes = {"layers": 2, "heads": 2, "head_dim": 12, "width": 24, "ffn": 42, "action_width": 15, "action_ffn": 22}
    model = [f"model.{key}={value}" for key, value in sizes.items()]
    model.append("model.action_steps=2")
    data = [f"data.shards={small_shards}", "data.validation_share=0.3", "validation.windows=7"]
    train = ["train.global_batch=8", "train.lr=2e-3", "train.beta1=0.9"]
    return [*model, *data, *train, "parallel.bucket=8000", "launch.device=cpu"]
