"""Builds Fast-WAM's modules from its checkout, at our sizes, and feeds them made-up inputs that are on the device."""

import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.files import read_yaml
from wamkit.configs.spec import LATENT_CHANNELS, TIME_FACTOR, ModelSpec
from wamkit.pipeline.bench import encoders
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Makes new weights in `dtype`. Casting them afterwards would first take twice the memory."""
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class NoVae(nn.Module):
    """Stands in for the VAE of a model that is fed ready latents."""

    temporal_downsample_factor = TIME_FACTOR


class Peer:
    def __init__(self, checkout: Path, device: torch.device, precision: str) -> None:
        self.device = device
        self.dtype = DTYPES[precision]
        # The compiler cannot trace the YAML reader's own kind of float.
        self._config = json.loads(json.dumps(read_yaml(str(checkout / "configs/model/fastwam.yaml"))))
        sys.path.insert(0, str(checkout / "src"))

    @staticmethod
    def _class(module: str, name: str) -> Any:
        return getattr(import_module(f"fastwam.models.wan22.{module}"), name)

    def vae(self) -> nn.Module:
        with self.device:
            return (
                self._class("wan_video_vae", "WanVideoVAE38")(dim=encoders.VAE_WIDTH)
                .to(self.dtype)
                .requires_grad_(False)
            )

    def model(self, spec: ModelSpec, with_vae: bool = False) -> nn.Module:
        """Returns the model as Fast-WAM's LIBERO recipe builds it."""
        gc.collect()
        a, inputs = spec.architecture, spec.inputs
        shared = {"num_layers": a.layers, "num_heads": a.heads, "attn_head_dim": a.head_dim, "freq_dim": a.freq_dim}
        shared |= {"text_dim": inputs.text_dim, "action_dim": inputs.action_dim, "use_gradient_checkpointing": False}
        video = self._config["video_dit_config"] | shared | {"hidden_dim": a.width, "ffn_dim": a.ffn}
        action = self._config["action_dit_config"] | shared | {"hidden_dim": a.action_width, "ffn_dim": a.action_ffn}
        with self.device, _default_dtype(self.dtype):
            experts = {
                "video": self._class("wan_video_dit", "WanVideoDiT")(**video),
                "action": self._class("action_dit", "ActionDiT")(**action),
            }
        return self._class("fastwam", "FastWAM")(
            *experts.values(),
            self._class("mot", "MoT")(experts, mot_checkpoint_mixed_attn=False),
            self.vae() if with_vae else NoVae(),
            text_dim=inputs.text_dim,
            proprio_dim=inputs.state_dim,
            device=self.device,
            torch_dtype=self.dtype,
        )

    def loss(self, model: Any, spec: ModelSpec, size: int, compiled: bool) -> Callable[[], Tensor]:
        inputs = spec.inputs
        latents = self._random(size, LATENT_CHANNELS, *inputs.latent_shape)
        model._encode_video_latents = lambda *_, **__: latents
        model.mot.compile_training_layers = compiled
        sample = self._context(spec, size) | {
            "video": self._random(1).expand(size, 3, inputs.video_frames, *inputs.image_size),  # only its shape is read
            "action": self._random(size, inputs.horizon, inputs.action_dim),
            "proprio": self._random(size, inputs.horizon, inputs.state_dim),
            "action_is_pad": torch.zeros(size, inputs.horizon, dtype=torch.bool, device=self.device),
            "image_is_pad": torch.zeros(size, inputs.video_frames, dtype=torch.bool, device=self.device),
        }
        return lambda: model.training_loss(sample)[0]

    def chunk(self, model: Any, spec: ModelSpec, compiled: bool) -> Callable[[], Tensor]:
        image, state = self._random(1, 3, *spec.inputs.image_size), self._random(spec.inputs.state_dim)
        options = self._context(spec, 1) | {"num_inference_steps": spec.architecture.action_steps, "seed": 0}
        options["compile_action_infer"] = compiled
        return lambda: model.infer_action(None, image, spec.inputs.horizon, state, **options)["action"]

    def encode(self, spec: ModelSpec, size: int) -> Callable[[], Tensor]:
        """Returns a function that encodes `size` windows as Fast-WAM's training step does, in one CUDA graph."""
        video = self._random(size, 3, spec.inputs.video_frames, *spec.inputs.image_size)
        owner = SimpleNamespace(vae=self.vae(), device=self.device)
        return partial(self._class("fastwam", "FastWAM")._encode_video_latents, owner, video)

    def _context(self, spec: ModelSpec, size: int) -> dict[str, Any]:
        context = self._random(size, spec.inputs.text_len, spec.inputs.text_dim)
        context[:, PROMPT_TOKENS:] = 0
        return {"context": context, "context_mask": context.new_ones(context.shape[:2], dtype=torch.bool)}

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)
