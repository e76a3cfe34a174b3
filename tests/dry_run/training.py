"""On the stand-in: steps as the first of RANKS ranks. Usage: training.py OUT.json RANKS PRESET [KEY=VALUE...]

With --thorough, it tries every length of prompt, and times the host's share of the `libero` preset's step.
"""

import itertools
import json
import os
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

import null_cuda
import null_nccl
import torch
import torch.distributed as dist
from compiling import compiled_so_far, graph_breaks
from torch.utils._pytree import tree_map_only

from wamkit.checkpoints.store import Progress
from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.bench.shapes import random_training_model
from wamkit.pipeline.bench.step import synthetic_loss
from wamkit.pipeline.bench.stored import synthetic_run
from wamkit.pipeline.model.batch import pack_text
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.runtime.plan import assumed_inputs, estimate
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.saver import Saver
from wamkit.pipeline.training.schedule import plan_batches
from wamkit.pipeline.training.step import take_step
from wamkit.pipeline.training.validation import _predict

GPU = torch.device("cuda", 0)
TIMED_STEPS = 9
# The compiler chooses by thresholds, which the ends cross, and by what divides a size.
SOME_LENGTHS = (1, 2, 3, 8, 17, 32, 63, 100)


def start_engine(settings, spec, world, rank=0):
    os.environ |= {"DS_ACCELERATOR": "cuda", "LOCAL_RANK": "0"}
    dist.init_process_group("nccl", world_size=world, rank=rank)
    from wamkit.pipeline.training.distilling_engine import make_engine

    ranks = Ranks(GPU, None, settings.parallel.tensor, lambda: None)
    engine = make_engine(spec, settings, plan_batches(settings, world), ranks)
    engine.load_frozen(torch.empty(shape, device=GPU) for shape in engine.frozen_shapes.values())
    kinds = ["weights", "teacher", "average"] if settings.distills else ["weights"]
    engine.load({kind: (torch.empty(shape, device=GPU) for shape in engine.shapes.values()) for kind in kinds}, 0)
    return engine


def without_values():
    """Leaves out what only compares or computes values, of which there are none."""
    stack = ExitStack()
    for module in ("stage3", "partitioned_param_coordinator"):
        stack.enter_context(patch(f"deepspeed.runtime.zero.{module}.assert_ints_same_as_other_ranks", lambda _: None))
    return stack


def without_host_memory():
    """An offloaded optimizer takes 20 GB of the host's memory, unless its pages are never written."""
    stack = ExitStack()
    stack.enter_context(patch("torch._fused_adamw_", lambda *_, **__: None))
    stack.enter_context(patch("torch.zeros_like", torch.empty_like))
    stack.enter_context(patch("torch.Tensor.pin_memory", lambda tensor: torch.empty_like(tensor, pin_memory=True)))
    return stack


def batches_of(engine, **options):
    pair = synthetic_batch(engine.spec, engine.batching.micro_batch, draws=engine.action_draws, **options)
    return itertools.repeat(tree_map_only(torch.Tensor, torch.Tensor.pin_memory, pair))


def batches_with_growing_prompts(engine, every_length):
    """From one token in the whole batch, to a different prompt of the full length for each sample."""
    (batch, noise), size, inputs = next(batches_of(engine)), engine.batching.micro_batch, engine.spec.inputs
    lengths = [tokens for tokens in range(1, inputs.text_len) if every_length or tokens in SOME_LENGTHS]
    for prompts, tokens in [(1, 1), *((size, tokens) for tokens in [*lengths, inputs.text_len])]:
        embeddings = [torch.zeros(tokens, inputs.text_dim, dtype=torch.bfloat16)] * prompts
        text, index = pack_text(embeddings, [sample % prompts for sample in range(size)], inputs.text_len)
        yield batch._replace(conditions=batch.conditions._replace(text=text, text_index=index)), noise


def peak_gb():
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return round(peak / 1e9, 2)


def count_step(engine, log):
    """It must not be the first step, since ZeRO 3 prefetches only once it has seen the order of the layers."""
    batches = batches_of(engine)
    peak_gb()
    null_nccl.sent.clear()
    before = null_cuda.counts()
    with null_cuda.logged(log) as launches:
        take_step(engine, batches, 1e-4)
    counts = null_cuda.counts() - before
    return {
        "launches": counts.launches,
        "waits": counts.waits,
        "fp8_products": launches["product", "fp8"],
        "peak_gb": peak_gb(),
        "sent_gb": round(null_nccl.sent.total() / 1e9, 2),
    }


def gather_checkpoint(engine, settings):
    """As far as the host's memory."""
    run = synthetic_run(settings, engine.spec).model_copy(update={"teacher": settings.distills})
    with patch("wamkit.pipeline.training.saver._write", lambda *_: None):
        saver = Saver("nowhere", run, 1, engine.ranks, lambda: None)
        saver.begin(Progress(), engine.shapes, engine.gather)
        saver.close()


def host_ratio(engine, settings):
    """The CPU time of a step, over that of forward and backward alone. They take turns, so both meet the same load."""
    model, batches = random_training_model(settings, engine.spec, GPU), batches_of(engine)
    loss = synthetic_loss(model, engine.spec, engine.batching.micro_batch)

    def alone():
        loss().backward()
        model.zero_grad()

    def seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    ratios = [seconds(lambda: take_step(engine, batches, 1e-4)) / seconds(alone) for _ in range(1 + TIMED_STEPS)]
    return round(median(ratios[1:]), 2)


def measure(settings, world, out, thorough):
    spec = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))
    engine = start_engine(settings, spec, world)
    plan = estimate(settings, world)
    figures = {"planned_gb": plan["memory_gb"]["total"], "loading_peak_gb": peak_gb()}
    figures["planned_sent_gb"] = sum(plan["sent_gb_per_step"].values())
    compiled = compiled_so_far()
    varied = batches_with_growing_prompts(engine, thorough)
    for first in varied:
        take_step(engine, itertools.chain([first], varied, itertools.repeat(first)), 1e-4)
    figures["longest_prompts_peak_gb"] = peak_gb()
    figures |= count_step(engine, out.with_suffix(".launches.tsv"))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        _predict(engine, *next(batches_of(engine)), imagine=engine.imagines)
    figures["validation_peak_gb"] = peak_gb()
    gather_checkpoint(engine, settings)
    figures["saving_peak_gb"] = peak_gb()
    figures["highest_peak_gb"] = max(value for name, value in figures.items() if name.endswith("peak_gb"))
    figures |= {"graphs": compiled.graphs, "graph_breaks": graph_breaks()}
    figures["compiled_later"] = sum(compiled_so_far()) - sum(compiled)
    figures["reserved_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 2)
    if thorough and settings == load_settings("libero"):
        figures["host_ratio"] = host_ratio(engine, settings)
    return figures


def main(out, world, preset, *words):
    settings = load_settings(preset, [word for word in words if word != "--thorough"])
    with without_values(), without_host_memory() if settings.parallel.offload else nullcontext():
        out.write_text(json.dumps(measure(settings, int(world), out, "--thorough" in words), indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
