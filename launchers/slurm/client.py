"""Calls Slurm's commands, with a time limit, a check, and an environment that carries no other job's state."""

import os
import re
import subprocess
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_fixed

from wamkit.configs.errors import UserError

# The job or step that we submit from describes itself in these, and the new job's srun would take them for options.
# SBATCH_* would overrule the script; the defaults among them are written into it.
_INHERITED = re.compile(
    r"SLURM_(?!CONF|JWT|CLUSTERS$|UMASK).*|(SLURMD|SRUN|SBATCH|SQUEUE|SCANCEL|PMI|PMIX|TORCHELASTIC)_.*"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_TRANSIENT = re.compile(r"timed out|unable to contact|try again|temporar|connect|zero bytes|standby", re.IGNORECASE)


class SlurmError(UserError):
    """A command of Slurm's failed, or gave no answer in time."""


def call(*words: str, seconds: float = 20) -> str:
    """Runs the Slurm command `words` once, for at most `seconds`, and returns its output. Raises SlurmError."""
    environment = {name: value for name, value in os.environ.items() if not _INHERITED.fullmatch(name)}
    if words[0] == "squeue":
        environment["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=seconds)
    except (subprocess.TimeoutExpired, OSError) as error:
        raise SlurmError(f"{words[0]}: {error}") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or done.stdout.strip() or f"{words[0]} failed")
    return done.stdout


@retry(
    retry=retry_if_exception(lambda error: bool(_TRANSIENT.search(str(error)))),
    stop=stop_after_attempt(5),
    wait=wait_fixed(2),
    reraise=True,
)
def call_with_retries(*words: str) -> str:
    """Like `call`, but tries again when a busy controller drops the request. The command must be safe to repeat."""
    return call(*words)


def sbatch(script: Path, *options: str) -> str:
    """Submits `script`, and returns the job's id. It is tried once, since a second try could queue a second job."""
    output = call("sbatch", "--parsable", *options, str(script), seconds=300)
    if not (match := re.search(r"^\d+(?=;|$)", output, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id: {output.strip()}")
    return match[0]
