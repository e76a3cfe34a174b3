"""Objectives and callbacks as a user would write them, some with a user's mistakes."""

import json
import threading
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from wamkit.pipeline.model.experts import VideoHead
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.objective import Objective
from wamkit.pipeline.training.callback import Callback


class Smooth(FlowLoss):
    def __init__(self, architecture, weight: float):
        super().__init__(architecture)
        if weight < 0:
            raise ValueError("the weight must not be negative")
        self.weight = weight

    def losses(self, batch, output):
        losses = super().losses(batch, output)
        change = output.predicted_actions.diff(dim=2).square().mean((1, 3))
        losses["smooth"] = self.masked_mean(change, batch.action_mask[:, 1:])
        losses["total"] = losses["total"] + self.weight * losses["smooth"]
        return losses


class OneStep(Objective):
    """Runs the model twice, once without gradients, and leaves the video head without any."""

    def setup(self, spec, device):
        self.teacher = nn.Linear(spec.inputs.action_dim, spec.inputs.action_dim).requires_grad_(False).to(device)
        nn.init.eye_(self.teacher.weight)
        nn.init.zeros_(self.teacher.bias)

    def __call__(self, model, batch, noise):
        latents = torch.cat([batch.latents[:, :, :1].float(), noise.video], 2)
        ones = torch.ones_like(noise.tau_action)
        with torch.no_grad():
            _, halfway = model(latents, noise.action, ones[:, 0], ones / 2, batch.conditions)
        _, velocity = model(latents, noise.action, ones[:, 0], ones, batch.conditions)
        target = noise.action - self.teacher(batch.actions[:, None]) + 0.1 * halfway
        # The gradient of a norm is not finite at zero, which is where the weights are while they are loaded.
        return {"total": (velocity - target).square().mean((1, 2, 3)) + 0.01 * velocity.square().sum((1, 2, 3)).sqrt()}


class LooksFirst(FlowLoss):
    """Runs the model in another mode before the usual pass, as a self-teacher or MeanFlow does."""

    def __init__(self, architecture, mode: str):
        super().__init__(architecture)
        self.mode = mode

    def __call__(self, model, batch, noise):
        def velocity(action_noise):
            return self.predict(model, batch, noise._replace(action=action_noise)).action_velocity

        if self.mode == "jvp":
            with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
                torch.func.jvp(velocity, (noise.action,), (noise.action,))
        elif self.mode == "inference":
            with torch.inference_mode():
                velocity(noise.action)
        return super().__call__(model, batch, noise)


class SpoilsOnePeer(FlowLoss):
    """Makes the gradient of one weight that is not split NaN, on the second rank alone."""

    def __call__(self, model, batch, noise):
        def spoil(module, _inputs):
            if isinstance(module, VideoHead) and torch.distributed.get_rank() and torch.is_grad_enabled():
                module.head.bias.register_hook(lambda gradient: gradient * torch.nan)

        with nn.modules.module.register_module_forward_pre_hook(spoil):
            return super().__call__(model, batch, noise)


class Faulty(FlowLoss):
    def __init__(self, architecture, fault: str):
        super().__init__(architecture)
        self.fault = fault
        if fault == "head":
            self.heads = {"value": nn.Linear(2, 1)}

    def losses(self, batch, output):
        losses = super().losses(batch, output)
        total = losses["total"]
        return {
            "tensor": total,
            "mean": losses | {"total": total.mean()},
            "detached": losses | {"total": total.detach()},
            "clash": losses | {"video_tau1": total},
            "by_rank": losses | {f"rank{torch.distributed.get_rank()}": total},
            "by_step": losses | {f"training{torch.is_grad_enabled()}": total},
            "hidden": losses | {"total": total * nn.Parameter(torch.ones(()))},
        }[self.fault]


class Diary(Callback):
    def on_start(self):
        self.write("start", self.run.resumed_step, self.run.total_steps)

    def on_step(self, step, metrics):
        self.write("step", step, metrics.pop("loss"))

    def on_validation(self, step, metrics, picture):
        self.write("validation", step, "action_mse" in metrics and picture.width > 0)

    def on_checkpoint(self, step, url):
        self.write("checkpoint", step, Path(url, "manifest.json").exists())

    def on_end(self, step, finished):
        self.write("end", step, finished)

    def write(self, *entry):
        assert threading.current_thread() is threading.main_thread()
        with Path(f"{self.run.run_dir}.diary").open("a") as file:
            print(json.dumps(entry), file=file)


class FailsInStep1(Callback):
    def on_step(self, step, metrics):
        raise KeyError("oops")


class FailsAtStart(Callback):
    def on_start(self):
        raise SystemExit("oops")


class Misspelt(Callback):
    def on_checkpont(self, step, url):
        pass


class WrongArguments(Callback):
    def on_checkpoint(self, step):
        pass


class NeedsArguments(Callback):
    def __init__(self, url):
        pass
