"""The cluster file: how to ask Slurm for nodes."""

import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.files import is_download, read_yaml
from wamkit.configs.load import validate
from wamkit.configs.settings import LaunchSettings

# A line break would end an #SBATCH line, and the rest would be run as a command.
Line = Annotated[str, Field(pattern=r"^[^\r\n]+$")]
# wamkit sets these sbatch options itself, since requeueing, the chain or the number of ranks depend on them.
_RESERVED_OPTIONS = {
    *("account", "array", "cpus-per-gpu", "cpus-per-task", "dependency", "error", "kill-on-invalid-dep", "mem"),
    *("no-requeue", "nodes", "ntasks", "ntasks-per-gpu", "ntasks-per-node", "open-mode", "output", "partition"),
    *("signal", "test-only", "time", "wait", "wrap"),
}
# Jobs without a GPU may still set these in `cpu_sbatch`.
_CPU_JOB_OPTIONS = {"account", "cpus-per-task", "mem", "time"}
# These options ask for GPUs, as `gres` also can.
GPU_OPTIONS = ("gpus-per-node", "gpus-per-task", "gpus")

Options = dict[str, bool | str]


def _as_lines(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) else value


def _as_options(value: Any) -> Any:
    """Turns numbers into text, since pydantic would take 1 and 0 for a flag that is on or off."""
    if not isinstance(value, dict):
        return value
    return {str(name).replace("_", "-"): str(item) if _is_number(item) else item for name, item in value.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


OptionName = Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")]
SbatchOptions = Annotated[dict[OptionName, bool | Line], BeforeValidator(_as_options)]


class GpuRequest(NamedTuple):
    """How the cluster file asks for the training job's GPUs."""

    option: str  # the sbatch option that asks for them
    type: str | None
    gpus: int
    other_gres: tuple[str, ...] = ()


class Cluster(Frozen):
    """The cluster file, which `--cluster FILE` names. It says how to ask Slurm for nodes."""

    partition: Line | None = Field(
        default=None, description="The partition for all jobs. If it is unset, Slurm's default is used."
    )
    cpu_partition: Line | None = Field(
        default=None, description="The partition for the jobs that need no GPU. If it is unset, they go to `partition`."
    )
    account: Line | None = Field(
        default=None, description="The account that the jobs are charged to. If it is unset, Slurm's default is used."
    )
    nodes: PositiveInt = Field(default=1, description="The number of nodes of the training job.")
    gpus: NonNegativeInt = Field(
        default=8,
        description="The number of GPUs on each training node. With 0, `launch.processes` ranks run on the CPUs of "
        "each node.",
    )
    gpu_type: Line | None = Field(
        default=None, description="Slurm's name for the type of GPU, such as `h100`. If it is unset, any type will do."
    )
    cpus: PositiveInt | None = Field(
        default=None, description="The number of CPUs on each training node. If it is unset, there are 8 for each GPU."
    )
    memory: Line | None = Field(
        default=None,
        description="The host memory of each training node, in a form that sbatch takes, such as `500G`. `wam plan` "
        "tells how much saving a checkpoint needs. If it is unset, Slurm's default is used.",
    )
    small_memory: Line | None = Field(
        default="48G",
        description="The host memory of each job other than training. With `null`, it is left to Slurm, or to "
        "`mem-per-cpu` in `sbatch`.",
    )
    time: str = Field(
        default="24:00:00",
        description="The time limit of each job, in any form that sbatch takes. A job that reaches it saves and "
        "requeues itself.",
    )
    warning_minutes: PositiveFloat = Field(
        default=10,
        description="How many minutes before the time limit a job is told to save. Allow time to write a checkpoint, "
        "which is 72 GB for the full model.",
    )
    setup: Annotated[tuple[str, ...], BeforeValidator(_as_lines)] = Field(
        default=(),
        description="Shell lines that run before each job, such as `module load cuda`. Keep keys and tokens out of "
        "them.",
    )
    sbatch: SbatchOptions = Field(
        default={},
        description="More sbatch options, by name; `true` is a flag with no value. Each option goes to the jobs that "
        "it suits (docs/slurm.md).",
    )
    cpu_sbatch: SbatchOptions = Field(
        default={},
        description="The sbatch options for the jobs that need no GPU, on top of `sbatch`. They may include "
        "`account`, `time`, `cpus-per-task` and `mem`. If your site demands a `qos` of every job, repeat it here.",
    )
    outage_requeues: NonNegativeInt = Field(
        default=10,
        description="How many times in a row a job is requeued because its storage cannot be reached, before it fails.",
    )
    offline: bool = Field(
        default=False,
        description="Whether the compute nodes lack internet access. If so, `wam fetch` must download everything "
        "before a job is queued.",
    )
    prepare_jobs: PositiveInt = Field(
        default=8, description="The number of jobs in the array that prepares data. Each has one GPU."
    )
    jobs_dir: Line = Field(
        default="runs/jobs",
        description="The folder for job scripts, logs and the copy of the code. The compute nodes must be able to see "
        "it.",
    )

    @property
    def minutes(self) -> float:
        """The time limit in minutes."""
        return _seconds(self.time) / 60

    @property
    def gpu_request(self) -> GpuRequest:
        """How the training job asks for its GPUs: as an option in `sbatch` does, or else by `gpus-per-node`."""
        requests = [(name, str(self.sbatch[name])) for name in GPU_OPTIONS if self.sbatch.get(name)]
        other_gres = []
        for item in str(self.sbatch.get("gres") or "").split(","):
            resource, _, amount = item.partition(":")
            if resource == "gpu":
                requests.append(("gres", amount))
            elif item:
                other_gres.append(item)
        if len(requests) > 1:
            raise ValueError("sbatch asks for GPUs twice; `gpus` and `gpu_type` are enough on most clusters")
        option, amount = requests[0] if requests else ("gpus-per-node", str(self.gpus))
        gpu_type, _, count = amount.rpartition(":")
        if not count.isdigit():
            # A type with no count, as in gpu:h100, means one GPU.
            gpu_type = amount
            count = "1"
        return GpuRequest(option, gpu_type or self.gpu_type, int(count), tuple(other_gres))

    def processes(self, launch: LaunchSettings) -> int:
        """Returns the number of ranks on each node, and refuses `launch` settings that contradict this file."""
        if launch.device == ("cpu" if self.gpus else "cuda"):
            raise UserError(f"launch.device={launch.device}, but the cluster file has gpus: {self.gpus}; change one")
        if self.gpus and launch.processes not in (None, self.gpus):
            raise UserError(f"launch.processes={launch.processes}, but the cluster file has {self.gpus} GPUs a node")
        return launch.processes or self.gpus or 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_time(self.time)
        self._check_time(str(self.cpu_sbatch.get("time", self.time)))
        self._check_options()
        self._check_gpus()
        return self

    def _check_time(self, time: str) -> None:
        minutes = _seconds(time) / 60
        if minutes <= self.warning_minutes:
            raise ValueError(
                f"time: {time} is {minutes:g} minutes, no more than warning_minutes: "
                f"{self.warning_minutes:g}; write hours as 24:00:00"
            )

    def _check_options(self) -> None:
        options = self.sbatch.keys() | (self.cpu_sbatch.keys() - _CPU_JOB_OPTIONS)
        if reserved := sorted(options & _RESERVED_OPTIONS):
            raise ValueError(f"sbatch: {reserved[0]} is set by wamkit, from this file's own keys; remove it")
        memory_options = sorted(self.sbatch.keys() & {"mem-per-cpu", "mem-per-gpu"})
        if self.memory and memory_options:
            raise ValueError(f"Slurm takes only one of `memory` and sbatch's {memory_options[0]}; remove one")
        if not all(isinstance(sbatch.get("requeue", True), bool) for sbatch in (self.sbatch, self.cpu_sbatch)):
            raise ValueError("sbatch: requeue is true or false")

    def _check_gpus(self) -> None:
        request = self.gpu_request
        # The option `gpus` counts those of the whole job, and the others count those of one node.
        expected = self.gpus * self.nodes if request.option == "gpus" else self.gpus
        if request.gpus != expected:
            raise ValueError(
                f"sbatch's {request.option} asks for {request.gpus} GPUs, but `gpus` is {self.gpus} a node; change one"
            )
        if self.gpu_type and (request.type != self.gpu_type or not self.gpus):
            conflict = f"sbatch's {request.option} names {request.type}" if self.gpus else "`gpus` is 0"
            raise ValueError(f"gpu_type is {self.gpu_type}, but {conflict}; change one")


def _seconds(text: str) -> int:
    """Returns the seconds in a time as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        raise ValueError(f"time: {text} is not a Slurm time, such as 90, 24:00:00 or 2-00:00:00")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def load_cluster(url: str) -> Cluster:
    """Reads and checks the cluster file at `url`."""
    if is_download(url):
        raise UserError(f"{url} is a download, and a cluster file holds shell commands; read it, and save a local copy")
    # null means the default, except for `small_memory`, where it leaves the choice to Slurm.
    values = {str(key): value for key, value in read_yaml(url).items() if value is not None or key == "small_memory"}
    return validate(Cluster, values, url)
