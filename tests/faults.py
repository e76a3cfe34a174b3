"""Fails each storage call of a prepare, train, resume and export in turn. Usage: faults.py ROOT SEED TRIALS

The faults strike below wamkit's storage layer: at the system calls for a folder, and at the requests for S3.
It prints one JSON line for each trial. With TRIALS above 0, it takes a seeded sample of that many for each stage.
"""

import errno
import hashlib
import io
import json
import os
import random
import re
import sys
import threading
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import s3fs
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error
from support import DATA

from wamkit.checkpoints import lock, store
from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.metrics import read_metrics
from wamkit.configs.load import load_settings
from wamkit.configs.system import storage
from wamkit.launchers.cli import main, report_errors
from wamkit.pipeline.training.loop import train
from wamkit.pipeline.training.ranks import Placement, join_ranks

ERRNOS = {"I/O error": errno.EIO, "stale handle": errno.ESTALE, "full disk": errno.ENOSPC}
AUDITED = {"os.scandir", "os.listdir", "os.remove", "os.rmdir", "os.chmod", "os.mkdir", "os.rename", "os.link", "open"}
NEED_ROOM = {"os.mkdir", "os.rename", "os.link", "create", "fsync", "write"}
SIZES = {"layers": 1, "heads": 1, "head_dim": 12, "width": 12, "ffn": 8, "action_width": 8, "action_ffn": 8}
SETTINGS = [
    *(f"model.{name}={size}" for name, size in SIZES.items()),
    *["prepare.tile_height=32", "prepare.tile_width=32", "prepare.text_len=4", "prepare.stride=16"],
    *["model.action_steps=1", "train.global_batch=2", "checkpoint.every=1", "checkpoint.keep=1"],
    *["validation.windows=1", "data.workers=0", "launch.device=cpu"],
]


class Faults:
    """Counts the calls below `root`, and fails that of number `at`, or all from it on."""

    def __init__(self, root):
        self.root, self._lock = storage.locate(root)[1], threading.Lock()
        self.arm(None)
        sys.addaudithook(self._audit)
        self._wrap(os, "stat", "lstat", "fsync", "pread", "write")
        real = s3fs.S3FileSystem._call_s3

        async def call_s3(fs, method, *args, **options):
            self._meet(method, f"{options['Bucket']}/{options.get('Key', options.get('Prefix'))}")
            return await real(fs, method, *args, **options)

        s3fs.S3FileSystem._call_s3 = call_s3

    def arm(self, kind, at=-1, lasting=False):
        self.kind, self.at, self.lasting, self.calls, self.struck = kind, at, lasting, 0, None

    def _audit(self, event, arguments):
        if event in AUDITED:
            self._meet("create" if event == "open" and arguments[2] & os.O_CREAT else event, arguments[0])

    def _wrap(self, module, *names):
        def wrapped(name, real):
            return lambda *args, **options: self._meet(name, args[0]) or real(*args, **options)

        for name in names:
            setattr(module, name, wrapped(name, getattr(module, name)))

    def _meet(self, call, target):
        if not self.kind or (self.kind == "full disk" and call not in NEED_ROOM):
            return
        path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)  # noqa: PTH115
        if not path.startswith(self.root):
            return
        with self._lock:
            number, self.calls = self.calls, self.calls + 1
        if number == self.at or (self.lasting and number > self.at):
            self.struck = self.struck or f"{call} {path.removeprefix(self.root)}"
            if self.kind != "503":
                raise OSError(ERRNOS[self.kind], os.strerror(ERRNOS[self.kind]))
            answer = {"Error": {"Code": "503", "Message": "Unavailable"}, "ResponseMetadata": {"HTTPStatusCode": 503}}
            raise translate_boto_error(ClientError(answer, call))


class Job:
    def __init__(self, root, ranks):
        self.root, self.ranks, self.faults = root, ranks, Faults(root)
        self.shards, self.run, self.model = (f"{root}/{name}" for name in ("shards", "run", "model"))
        self.fs, self.path = storage.locate(root)
        self._checked = {}

    def command(self, stage):
        """Its status and what it printed."""
        with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
            if stage == "prepare":
                status = main(["prepare", f"{self.root}/source", f"--out={self.shards}", *SETTINGS])
            elif stage == "export":
                status = main(["export", self.run, f"--out={self.model}"])
            else:
                words = [f"data.shards={self.shards}", f"run.dir={self.run}", f"train.steps={2 + (stage == 'resume')}"]
                settings = load_settings("tiny", [*SETTINGS, *words])
                status = report_errors(lambda: not train(settings, self.ranks, threading.Event()))
        return int(status), output.getvalue()

    def files(self):
        paths = [path for path in self.fs.find(self.path) if not path.startswith(f"{self.path}/source/")]
        return self.fs.cat(paths) if paths else {}

    def unnormalize(self, files):
        now = self.files()
        for path in now.keys() - files.keys():
            self.fs.rm_file(path)
        for path in [path for path in files if now.get(path) != files[path]]:
            storage.write_bytes(self.root + path.removeprefix(self.path), files[path])
        if storage.is_local(self.root):
            for folder, _, _ in list(os.walk(self.root, topdown=False)):
                if not any(Path(folder).iterdir()):
                    Path(folder).rmdir()
            return
        # SeaweedFS has real folders.
        for folder, _, _ in list(self.fs.walk(self.path, topdown=False)):
            if "/source" not in folder and not any(path.startswith(f"{folder}/") for path in [*files, f"{self.path}/"]):
                bucket, _, key = folder.partition("/")
                self.fs.call_s3("delete_object", Bucket=bucket, Key=f"{key}/")

    def last_good(self, files):
        """The steps of the last checkpoint and of the model, having read every tensor against its checksum."""
        # Reading tensor by tensor is slow, and most trials end with the same files.
        key = frozenset(
            (path, hash(data)) for path, data in files.items() if re.search(r"/(step-\d+|model)/[^.]", path)
        )
        if key not in self._checked:
            self._checked[key] = self._read_last()
        return self._checked[key]

    def _read_last(self):
        steps = [0, 0]
        if committed := store.committed_steps(self.run):
            checkpoint = store.read_checkpoint(store.checkpoint_url(self.run, committed[-1]))
            steps[0] = committed[-1] * all(dict(checkpoint.tensors(kind)) for kind in store.KINDS)
        if storage.exists(f"{self.model}/config.json"):
            steps[1] = read_model(self.model).config.origin.step * bool(dict(read_model(self.model).tensors()))
        return steps

    def bits(self, files):
        """Of the shards, the last checkpoint, the metrics and the model."""
        kept = re.compile(rf"/(shards/.*\.(tar|bin)|(step-{self.last_good(files)[0]:08d}|model)/[^.]*\.safetensors)$")
        digests = sorted(hashlib.sha256(data).hexdigest() for path, data in files.items() if kept.search(path))
        losses = [(line["step"], line["loss"], line["grad_norm"]) for line in read_metrics(self.run)]
        return digests, losses, files[f"{self.path}/shards/manifest.json"], self.last_good(files)

    def trial(self, stage, fault, before, after):
        self.faults.arm(*fault)
        try:
            status, output = self.command(stage)
        finally:
            struck, self.faults.kind = self.faults.struck, None
        files = self.files()
        assert all(now >= then for now, then in zip(self.last_good(files), before, strict=True)), "work was lost"
        if status:
            assert self.path in output, f"the message names no path: {output}"
            assert status == (1 if fault[0] == "full disk" else 75), f"status {status}: {output}"
            again, output = self.command(stage)
            assert again == 0, f"the same command fails again: {output}"
            files = self.files()
        assert self.bits(files) == after, "other bits"
        return {"status": status, "struck": struck}

    def trials(self, stage, choose):
        files, faults = self.files(), []
        before = self.last_good(files)
        for kind in ERRNOS if storage.is_local(self.root) else ["503"]:
            self.unnormalize(files)
            self.faults.arm(kind)
            status, output = self.command(stage)
            faults += [(kind, at, lasting) for at in range(self.faults.calls) for lasting in (False, True)]
            self.faults.arm(None)
            assert status == 0, output
        done = self.files()
        after = self.bits(done)
        for fault in choose(faults):
            self.unnormalize(files)
            line = {"stage": stage, "fault": fault, "of": len(faults)}
            try:
                line |= self.trial(stage, fault, before, after)
            except Exception:
                line |= {"struck": self.faults.struck, "failure": traceback.format_exc()[-1500:]}
            print(json.dumps(line), flush=True)
        self.unnormalize(done)


def run_trials(root, seed, count):
    os.environ["WAM_STORE_PATIENCE"] = "0"  # A failure is then tried once more, with no wait.
    lock._is_running = lambda _: False  # A real job that left its lock behind would have exited.
    for file in filter(Path.is_file, (DATA / "colours_v30").rglob("*")):
        storage.write_bytes(f"{root}/source/{file.relative_to(DATA / 'colours_v30')}", file.read_bytes())
    settings, generator = load_settings("tiny", SETTINGS), random.Random(seed)
    with TemporaryDirectory() as meeting, join_ranks(Placement(0, 1, 0, f"file://{meeting}/ranks"), settings) as ranks:
        job = Job(root, ranks)
        for stage in ("prepare", "train", "resume", "export"):
            if stage == "resume":
                assert job.command("export")[0] == 0  # so that the last stage has a model to replace
            job.trials(stage, lambda faults: generator.sample(faults, count) if count else faults)


if __name__ == "__main__":
    run_trials(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
