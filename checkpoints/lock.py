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

HEARTBEAT_SECONDS = 3.0
# A lock that stays the same for this long has no holder. NFS may show a stale file for a minute.
SILENT_SECONDS = 75.0
CLOCK_SKEW_SECONDS = 600.0

log = logging.getLogger(__name__)


class LockHolder(NamedTuple):
    """The process that holds a run's lock, as `lock.json` describes it."""

    id: str
    host: str
    pid: int
    started: float  # when the process began
    job: str | None  # its Slurm job's id
    restarts: int  # how often that job has been requeued
    time: float = 0  # when it last wrote the lock
    # A lock of format 1 has neither of these.
    pid_space: str | None = None
    run_dir: str | None = None

    def __str__(self) -> str:
        return f"Slurm job {self.job}" if self.job else f"process {self.pid} on {self.host}"


class RunLock:
    """A context manager that holds the lock on `run_dir`. Entering it raises a UserError if another job does."""

    def __init__(self, run_dir: str) -> None:
        self.run_dir = run_dir
        self._url = storage.join(run_dir, "lock.json")
        self._own = LockHolder(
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
        self._heartbeat = threading.Thread(target=self._keep_alive, daemon=True)
        self._stale_content: bytes | None = None  # a lock that has already been found to have no holder
        self.taken_by: LockHolder | None = None

    def __enter__(self) -> Self:
        self.refuse_if_held()
        self._write()
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(Exception):  # A lock that is left behind only delays the next job.
            self.confirm()
            storage.remove(self._url)

    def refuse_if_held(self) -> None:
        """Raises a UserError if a live job holds the lock. Finding out can take up to `SILENT_SECONDS`."""
        content = storage.read_if_there(self._url)
        holder = None if content in (None, self._stale_content) else self._live_holder(content)
        if holder:
            raise UserError(f"{self.run_dir} is in use by {holder}; wait until that ends, or choose another run.dir")
        self._stale_content = content

    def confirm(self) -> None:
        """Reads the lock again, and raises a UserError if another job has taken it.

        When two jobs take the lock at the same moment, the one that wrote last keeps it.
        """
        holder = _parse(storage.read_if_there(self._url))
        if holder and holder.id != self._own.id:
            self.taken_by = holder
        self.raise_if_taken()

    def raise_if_taken(self) -> None:
        """Raises a UserError if another job is known to have taken the lock. It reads nothing."""
        if self.taken_by:
            raise UserError(f"{self.run_dir} has been taken over by {self.taken_by}")

    def _live_holder(self, content: bytes | None) -> LockHolder | None:
        holder = _parse(content)
        own = self._own
        if holder is None:
            # A power cut leaves an empty file. A live job would soon write it again.
            return self._watch(content, 2 * HEARTBEAT_SECONDS)
        if holder.job and holder.job == own.job and holder.restarts < own.restarts:
            return None
        # Containers may share a host name, and each numbers its processes by itself.
        if holder.pid_space and holder.pid_space == own.pid_space:
            if not _is_running(holder):
                return None
            # Otherwise the lock came along with a copy of the run, unless the folder is mounted twice.
            return holder if holder.run_dir == own.run_dir else self._watch(content, 2 * HEARTBEAT_SECONDS)
        if time.time() - holder.time > CLOCK_SKEW_SECONDS:
            return None
        log.info("Waiting up to %.0f s to see whether %s still runs.", SILENT_SECONDS, holder)
        return self._watch(content, SILENT_SECONDS)

    def _watch(self, content: bytes | None, seconds: float) -> LockHolder | None:
        """Returns whoever rewrites the lock within `seconds`, or None if it keeps its `content`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 3)
            current = storage.read_if_there(self._url)
            if current != content:
                return _parse(current)
        return None

    def _keep_alive(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS) and not self.taken_by:
            with suppress(Exception):  # The next heartbeat tries again, and a save reports a store that stays down.
                self.confirm()
                self._write()

    def _write(self) -> None:
        storage.write_bytes(self._url, json.dumps(self._own._replace(time=time.time())._asdict()).encode())


def _parse(content: bytes | None) -> LockHolder | None:
    with suppress(ValueError, TypeError, AttributeError):
        fields = json.loads(content or b"")
        return LockHolder(**{key: value for key, value in fields.items() if key in LockHolder._fields})
    return None


def _pid_space() -> str | None:
    """Returns a name that two processes share only if a process id means the same to both."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _is_running(holder: LockHolder) -> bool:
    try:
        process = psutil.Process(holder.pid)
        return abs(process.create_time() - holder.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
