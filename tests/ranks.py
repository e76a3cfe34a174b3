"""Runs many training jobs in one launch of n ranks, since a launch costs far more than a small job."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from forks import run_forked

from wamkit.checkpoints import store
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.system.processes import exit_quickly
from wamkit.launchers.local.exit_status import report_errors
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.training import loop
from wamkit.pipeline.training.metrics import read_metrics
from wamkit.pipeline.training.ranks import Placement, Ranks, join_ranks


def job(run_dir, *overrides, stop_after=None, spoil=None, config="tiny", backend="inductor"):
    """`spoil` maps a step to the factor by which the last rank's first target actions are multiplied in it.

    Where blocks are compiled, it is with `backend`, and a graph break fails the job.
    """
    words = [f"run.dir={run_dir}", "launch.device=cpu", *overrides]
    return {"config": config, "words": words, "stop_after": stop_after, "spoil": spoil or {}, "backend": backend}


def launch(processes, jobs):
    """A job that ends in a UserError leaves its text in `error.txt` beside its folder."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        words = [__file__, f"file://{folder}/ranks", json.dumps(jobs)]
        done = run_forked(*([*words, index, processes] for index in range(processes)))
    assert not any(rank.returncode for rank in done), "\n".join(rank.stderr[-6000:] for rank in done)
    return "".join(rank.stderr for rank in done)


def tensors_of(run_dir, kind="weights", step=None):
    return dict(store.find_checkpoint(str(run_dir), step).tensors(kind))


def distance(got, want):
    """Of all tensors together, relative to `want`."""
    flat = [torch.cat([tensors[name].flatten() for name in want]).double() for tensors in (got, want)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def assert_agree(run_dir, reference):
    """Loss and gradient norm within 1e-5, all weights together within 1e-5, and each tensor within 1e-4."""
    got, want = read_metrics(str(run_dir)), read_metrics(str(reference))
    assert [line["step"] for line in got] == [line["step"] for line in want]
    for ours, theirs in zip(got, want, strict=True):
        for key in theirs.keys() & {"loss", "loss_video", "loss_action", "grad_norm", "validation_loss", "action_mse"}:
            assert ours[key] == theirs[key] or abs(ours[key] - theirs[key]) <= 1e-5 * theirs[key], (key, ours, theirs)
    got, want = tensors_of(run_dir), tensors_of(reference)
    assert distance(got, want) <= 1e-5
    for name in want:
        assert got[name].equal(want[name]) or distance(got, {name: want[name]}) <= 1e-4, name


def assert_same_bits(run_dir, reference):
    keys = ["step", "grad_norm", "loss"]
    run = store.read_run(str(reference))
    keys += ["loss_consistency", "loss_anchor"] if run.teacher else ["loss_video", "loss_action"]
    got, want = ([[line[key] for key in keys] for line in read_metrics(str(url))] for url in (run_dir, reference))
    assert got == want
    for kind in run.kinds:
        torch.testing.assert_close(tensors_of(run_dir, kind), tensors_of(reference, kind), rtol=0, atol=0)


class _Script:
    """Stands in for the stop event, and spoils batches, by the number of the step being taken."""

    def __init__(self, case, settings, ranks):
        self.case, self.is_last, self.step = case, ranks.rank == ranks.world - 1, 0
        self.global_batch = settings.train.global_batch

    def is_set(self):
        # One rank alone is asked, and the others must follow.
        return self.is_last and self.step == self.case["stop_after"]

    def batches(self, real, dataset, spec, seed, numbers, *rest):
        for these, (batch, noise) in zip(numbers, real(dataset, spec, seed, numbers, *rest), strict=True):
            self.step = these.start // self.global_batch + 1
            if str(self.step) in self.case["spoil"] and these.stop % self.global_batch == 0:
                batch.actions[-1] *= float(self.case["spoil"][str(self.step)])
            yield batch, noise


def _rank(rendezvous, cases, index, count):
    real = loop.training_batches
    first = load_settings(cases[0]["config"], cases[0]["words"])
    with join_ranks(Placement(index, count, index, rendezvous), first) as joined:
        from wamkit.pipeline.training import engine

        for case in cases:
            settings = load_settings(case["config"], case["words"])
            ranks = Ranks(joined.device, joined._control, settings.parallel.tensor, joined.heartbeat)
            script = _Script(case, settings, ranks)
            loop.training_batches = partial(script.batches, real)
            engine.compile_blocks = partial(compile_blocks, backend=case["backend"], fullgraph=True)
            try:
                loop.train(settings, ranks, script)
            except UserError as error:
                Path(f"{settings.run.dir}.error.txt").write_text(str(error))


def main(rendezvous, cases, index, count):
    exit_quickly()
    return report_errors(partial(_rank, rendezvous, json.loads(cases), int(index), int(count)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
