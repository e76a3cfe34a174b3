"""The data sheets of the GPUs that `wam plan` knows by name."""

from typing import NamedTuple


class Gpu(NamedTuple):
    """What its maker states for one GPU."""

    memory_gb: float
    tflop_per_s: float  # of dense bf16 products
    memory_gb_per_s: float
    link_gb_per_s: float  # in each direction, to the other GPUs of a node, by NVLink or else by PCIe


GPUS = {
    "h100": Gpu(80, 989, 3350, 450),
    "h100-pcie": Gpu(80, 756, 2000, 64),
    "h200": Gpu(141, 989, 4800, 450),
    "b200": Gpu(180, 2250, 8000, 900),
    "a100": Gpu(80, 312, 2039, 300),
    "a100-40gb": Gpu(40, 312, 1555, 300),
    "l40s": Gpu(48, 362, 864, 32),
    "rtx4090": Gpu(24, 165, 1008, 32),
}


class Hardware(NamedTuple):
    """The machines that a run's time is estimated for."""

    gpu: str  # a key of GPUS
    gpus_per_node: int
    network_gbit: float | None  # the gigabits a second that a node can send, over all of its adapters
