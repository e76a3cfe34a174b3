"""On the stand-in: compiles as one of two tensor-parallel peers. Usage: ordering.py OUT.json RANK"""

import json
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import null_nccl
import torch
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import contains_collective
from training import batches_of, start_engine, without_values

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.runtime.plan import assumed_inputs
from wamkit.pipeline.training.step import take_step


def main(out, rank):
    settings = load_settings("libero", ["parallel.tensor=2", "model.layers=2"])
    graphs, unordered, sent = [], [], []
    real_codegen, real_send = Scheduler.codegen, null_nccl.NullGroup._send

    def codegen(scheduler):
        collectives = [node for node in scheduler.nodes if contains_collective(node)]
        graphs.append([sorted(origin.name for origin in node.node.origins) for node in collectives])
        unordered.extend(str(late) for early, late in pairwise(collectives) if early.get_name() not in late.ancestors)
        return real_codegen(scheduler)

    def send(group, name, tensors, **options):
        sent.append([name, group.size(), [tensor.nbytes for tensor in tensors]])
        return real_send(group, name, tensors, **options)

    # The peers schedule their kernels differently, as real ones might. Cached code would not be scheduled at all.
    options = {"fx_graph_cache": False, "reorder_for_peak_memory": rank == 0}
    with without_values(), torch._inductor.config.patch(options), patch.object(Scheduler, "codegen", codegen):
        spec = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))
        engine = start_engine(settings, spec, 8, rank)
        with patch.object(null_nccl.NullGroup, "_send", send):
            take_step(engine, batches_of(engine), 1e-4)
    out.write_text(json.dumps({"graphs": graphs, "unordered": unordered, "sent": sent}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
