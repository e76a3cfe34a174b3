"""Keeps a second live job out of a run's folder, without blocking the restart of a dead one.

Object stores have no locks, so the holder rewrites `lock.json` every few seconds and others watch whether it changes.
"""

import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage

BEAT_SECONDS = 3.0
# A lock that stays the same for this long has no holder. NFS may show a stale file for a minute.
SILENT_SECONDS = 75.0
CLOCK_SKEW_SECONDS = 600.0

log = logging.getLogger(__name__)


class Holder(NamedTuple):
    id: str
    host: str
    pid: int
    started: float
    job: str | None
    restarts: int
    time: float = 0
    # Format 1 has neither.
    pid_space: str | None = None
    run_dir: str | None = None

    def __str__(self) -> str:
        return f"Slurm job {self.job}" if self.job else f"process {self.pid} on {self.host}"


class RunLock:
    def __init__(self, run_dir: str) -> None:
        self.run_dir, self._url = run_dir, storage.join(run_dir, "lock.json")
        self._me = Holder(
            id=uuid.uuid4().hex,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            job=os.environ.get("SLURM_JOB_ID"),
            restarts=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            pid_space=_pid_space(),
            run_dir=storage.resolved(run_dir),
        )
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._dead: bytes | None = None  # a lock that has been watched already
        self.taken_by: Holder | None = None

    def __enter__(self) -> Self:
        self.refuse_if_held()
        self._write()
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        with suppress(Exception):  # a lock that is left behind only delays the next job
            self.confirm()
            storage.remove(self._url)

    def refuse_if_held(self) -> None:
        content = storage.read_if_there(self._url)
        if content not in (None, self._dead) and (holder := self._live_holder(content)):
            raise UserError(f"{self.run_dir} is in use by {holder}; wait until that ends, or choose another run.dir")
        self._dead = content

    def confirm(self) -> None:
        """Reads the lock again. Of two jobs that took it at the same moment, the one that wrote last keeps it."""
        if (holder := _parse(storage.read_if_there(self._url))) and holder.id != self._me.id:
            self.taken_by = holder
        self.raise_if_taken()

    def raise_if_taken(self) -> None:
        if self.taken_by:
            raise UserError(f"{self.run_dir} has been taken over by {self.taken_by}")

    def _live_holder(self, content: bytes | None) -> Holder | None:
        holder, me = _parse(content), self._me
        if holder is None:
            # A power cut leaves an empty file. A live job would soon write it again.
            return self._watch(content, 2 * BEAT_SECONDS)
        if holder.job and holder.job == me.job and holder.restarts < me.restarts:
            return None
        # Containers may share a host name, and each numbers its processes by itself.
        if holder.pid_space and holder.pid_space == me.pid_space:
            if not _is_running(holder):
                return None
            # Otherwise the lock came along with a copy of the run, unless the folder is mounted twice.
            return holder if holder.run_dir == me.run_dir else self._watch(content, 2 * BEAT_SECONDS)
        if time.time() - holder.time > CLOCK_SKEW_SECONDS:
            return None
        log.info("Waiting up to %.0f s to see whether %s still runs.", SILENT_SECONDS, holder)
        return self._watch(content, SILENT_SECONDS)

    def _watch(self, content: bytes | None, seconds: float) -> Holder | None:
        """Whoever writes the lock within that time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 3)
            if (now := storage.read_if_there(self._url)) != content:
                return _parse(now)
        return None

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS) and not self.taken_by:
            with suppress(Exception):  # the next beat tries again, and a save reports a store that stays down
                self.confirm()
                self._write()

    def _write(self) -> None:
        storage.write_bytes(self._url, json.dumps(self._me._replace(time=time.time())._asdict()).encode())


def _parse(content: bytes | None) -> Holder | None:
    with suppress(ValueError, TypeError, AttributeError):
        return Holder(**{key: value for key, value in json.loads(content or b"").items() if key in Holder._fields})
    return None


def _pid_space() -> str | None:
    """The same for two processes only if a process id means the same to both."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _is_running(holder: Holder) -> bool:
    try:
        process = psutil.Process(holder.pid)
        return abs(process.create_time() - holder.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
