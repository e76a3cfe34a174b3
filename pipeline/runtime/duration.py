"""Estimates how long training takes, from a step's counts and a GPU's data sheet. It measures nothing."""

from contextlib import suppress
from typing import Any, NamedTuple

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.errors import UserError
from wamkit.configs.gpus import GPUS, Hardware
from wamkit.configs.load import validate
from wamkit.configs.settings import Settings
from wamkit.pipeline.runtime.footprint import STATE_BYTES, Footprint
from wamkit.pipeline.training.schedule import plan_batches

GPU_COUNTS = (8, 16, 32, 64, 128, 256, 512)
CLEAR_GAIN = 0.15  # An estimate is too rough to advise a change for less.
REACHED_SHARE = 0.8  # A large product, copy or collective reaches about this share of the rate on a data sheet.
# For compiled and for plain blocks: the bytes moved outside products, for each byte kept for the backward pass.
# `wam bench counts` gives both.
MOVED_PER_KEPT = {True: 5.5, False: 9.6}
PYTHON_SECONDS_PER_LAYER = {True: 0.005, False: 0.012}  # to launch a micro-batch's forward and backward pass


class StepTime(NamedTuple):
    """The seconds that each part of a step would take by itself."""

    gpu: float
    python: float
    network: float

    @property
    def slowest_part(self) -> str:
        """The name of the field that takes the longest."""
        return self._fields[self.index(max(self))]

    @property
    def bounds(self) -> tuple[float, float]:
        """The step's seconds if all of the traffic overlaps other work, and if none of it does."""
        return max(self), max(self.gpu, self.python) + self.network


class Durations:
    """Estimates the times of one model. Each method takes settings and a number of GPUs, so that those can be compared.

    Args:
        footprint: The model's memory and traffic.
        flops: The arithmetic of one sample.
        hardware: The machines.
        usable_bytes: How much of a GPU's memory a layout may take.
    """

    def __init__(self, footprint: Footprint, flops: float, hardware: Hardware, usable_bytes: float) -> None:
        self._footprint = footprint
        self._flops = flops
        self._hardware = hardware
        self._gpu = GPUS[hardware.gpu]
        self._usable_bytes = usable_bytes

    def report(self, settings: Settings, world: int, steps: int | None) -> dict[str, Any]:
        """Returns the `estimated_times` of `steps` on `world` GPUs and on other numbers, and any `changes_for_speed`.

        Raises:
            UserError: The time on `world` GPUs cannot be estimated.
        """
        rows = {world: self._row(settings, world, steps)}
        for gpus in GPU_COUNTS:
            with suppress(UserError):  # So many cannot share the batch, or the rate between nodes was not given.
                rows[gpus] = self._row(settings, gpus, steps)
        return {
            "estimated_times": [rows[gpus] for gpus in sorted(rows)],
            "changes_for_speed": self._changes_for_speed(settings, world),
        }

    def step(self, settings: Settings, gpus: int) -> StepTime:
        """Returns the parts of a step on that many `gpus`, or raises a `UserError` if it cannot be estimated."""
        if settings.parallel.offload or settings.train.weights == "fp32":
            remedy = f"give --gpu-gb {self._gpu.memory_gb} in place of --gpu"
            raise UserError(f"the time cannot be estimated with parallel.offload or in fp32; {remedy}")
        batching = plan_batches(settings, gpus)
        tensor_size = settings.parallel.tensor
        # Checkpointing repeats the forward pass, which is a third of the work.
        passes = batching.accumulation * (4 / 3 if settings.train.activation_checkpointing else 1)
        products = passes * batching.micro_batch * self._flops / tensor_size / (1e12 * self._gpu.tflop_per_s)
        other_kernels = self._moved_bytes(settings, gpus, passes) / (1e9 * self._gpu.memory_gb_per_s)

        sent = self._footprint.on(gpus).traffic(settings)
        # A layer waits for each sum over its tensor-parallel peers, so those count as the GPU's own time.
        sums = sent["tensor_parallel"] / self._ring_rate(tensor_size, rings=1)
        network = sent["data_parallel"] / self._ring_rate(gpus, rings=tensor_size)
        python = passes * settings.model.layers * PYTHON_SECONDS_PER_LAYER[settings.compiles_on("cuda")]
        return StepTime((products + other_kernels + sums) / REACHED_SHARE, python, network / REACHED_SHARE)

    def _moved_bytes(self, settings: Settings, gpus: int, passes: float) -> float:
        """Returns the bytes that a GPU reads and writes in a step, outside the matrix products."""
        batching = plan_batches(settings, gpus)
        keeping_all = _changed(settings, "train", activation_checkpointing=False)
        kept = self._footprint.on(gpus).memory(keeping_all)[0]["activations"]
        activations = passes * MOVED_PER_KEPT[settings.compiles_on("cuda")] * kept
        trained = self._footprint.trained_parameters / settings.parallel.tensor
        cast = DTYPES[settings.train.weights].itemsize + 4  # between a weight's type and float32
        gradients = batching.accumulation * cast * trained
        optimizer = (2 * STATE_BYTES + cast) * trained / batching.data_ranks
        return activations + gradients + optimizer

    def _ring_rate(self, gpus: int, rings: int) -> float:
        """Returns the bytes a second of one of several `rings` among `gpus`. A ring leaves each node only once."""
        hardware = self._hardware
        link = 1e9 * self._gpu.link_gb_per_s
        if gpus <= hardware.gpus_per_node:
            return link
        if hardware.network_gbit is None:
            raise UserError(f"{gpus} GPUs are more than a node; give the rate between nodes, as in --network-gbit 400")
        return min(link, 1e9 * hardware.network_gbit / 8 / min(rings, hardware.gpus_per_node))

    def _fits(self, settings: Settings, gpus: int) -> bool:
        return self._footprint.on(gpus).fits(settings, self._usable_bytes)

    def _row(self, settings: Settings, gpus: int, steps: int | None) -> dict[str, Any]:
        time = self.step(settings, gpus)
        return {
            "gpus": gpus,
            "fits": self._fits(settings, gpus),
            "slowest_part": time.slowest_part,
            "step_s": [_two_digits(seconds) for seconds in time.bounds],
            "run_hours": [_two_digits(steps * seconds / 3600) for seconds in time.bounds] if steps else None,
        }

    def _changes_for_speed(self, settings: Settings, gpus: int) -> list[str]:
        """Returns the override of the ZeRO stage that fits and is clearly the fastest, if there is one."""
        seconds = {}
        for stage in (1, 2, 3):
            with suppress(UserError):  # This stage cannot work with the other settings.
                other = _changed(settings, "parallel", zero=stage)
                if self._fits(other, gpus):
                    seconds[stage] = sum(self.step(other, gpus).bounds)
        best = min(seconds, key=seconds.__getitem__, default=None)
        is_faster = best and seconds[best] < (1 - CLEAR_GAIN) * sum(self.step(settings, gpus).bounds)
        return [f"parallel.zero={best}"] if is_faster else []


def _changed(settings: Settings, section: str, **changes: Any) -> Settings:
    values = settings.model_dump()
    values[section] |= changes
    return validate(Settings, values)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
