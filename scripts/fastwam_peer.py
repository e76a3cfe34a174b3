"""Builds Fast-WAM's modules from its checkout, at our sizes, and feeds them made-up inputs that are on the device."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.files import read_yaml
from wamkit.configs.spec import LATENT_CHANNELS, TIME_FACTOR, Inputs, ModelSpec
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


class ReadyLatents(nn.Module):
    """Stands in for the VAE, and returns random latents at no cost."""

    temporal_downsample_factor = TIME_FACTOR

    def __init__(self, inputs: Inputs, random: Callable[..., Tensor]) -> None:
        super().__init__()
        self._latents = cache(lambda size, frames: random(size, LATENT_CHANNELS, frames, *inputs.latent_size))
        self._frames = inputs.latent_frames

    def encode(self, videos: Any, **_: Any) -> Tensor:
        return self._latents(len(videos), self._frames if videos[0].shape[1] > 1 else 1)


class Peer:
    def __init__(self, checkout: Path, device: torch.device, precision: str) -> None:
        self.device = device
        self.dtype = DTYPES[precision]
        self._config = read_yaml(str(checkout / "configs/model/fastwam.yaml"))
        sys.path.insert(0, str(checkout / "src"))

    @staticmethod
    def _class(module: str, name: str) -> Any:
        return getattr(import_module(f"fastwam.models.wan22.{module}"), name)

    def vae(self, dtype: torch.dtype) -> nn.Module:
        with self.device:
            return self._class("wan_video_vae", "WanVideoVAE38")(dim=encoders.VAE_WIDTH).to(dtype)

    def model(self, spec: ModelSpec, with_vae: bool = False) -> nn.Module:
        """Returns the model as Fast-WAM's LIBERO recipe builds it. Without a VAE, it is fed ready latents."""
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
            self.vae(self.dtype) if with_vae else ReadyLatents(spec.inputs, self._random),
            text_dim=inputs.text_dim,
            proprio_dim=inputs.state_dim,
            device=self.device,
            torch_dtype=self.dtype,
        )

    def loss(self, model: Any, spec: ModelSpec, size: int) -> Callable[[], Tensor]:
        inputs = spec.inputs
        sample = self._context(spec, size) | {
            "video": self._random(1).expand(size, 3, inputs.video_frames, *inputs.image_size),  # only its shape is read
            "action": self._random(size, inputs.horizon, inputs.action_dim),
            "proprio": self._random(size, inputs.horizon, inputs.state_dim),
            "action_is_pad": torch.zeros(size, inputs.horizon, dtype=torch.bool, device=self.device),
            "image_is_pad": torch.zeros(size, inputs.video_frames, dtype=torch.bool, device=self.device),
        }
        return lambda: model.training_loss(sample)[0]

    def chunk(self, model: Any, spec: ModelSpec) -> Callable[[], Tensor]:
        image, state = self._random(1, 3, *spec.inputs.image_size), self._random(spec.inputs.state_dim)
        options = self._context(spec, 1) | {"num_inference_steps": spec.architecture.action_steps, "seed": 0}

        def act() -> Tensor:
            # Compiled graphs keep their results until the next such mark, and the action steps read the video's.
            torch.compiler.cudagraph_mark_step_begin()
            return model.infer_action(None, image, spec.inputs.horizon, state, **options)["action"]

        return act

    @staticmethod
    def compile(model: Any) -> None:
        """Compiles both experts into CUDA graphs, which Fast-WAM's own code does not do."""
        for owner, name in ((model.mot, "prefill_video_cache"), (model, "_predict_action_noise_with_cache")):
            setattr(owner, name, torch.compile(getattr(owner, name), mode="reduce-overhead", fullgraph=True))

    def _context(self, spec: ModelSpec, size: int) -> dict[str, Any]:
        context = self._random(size, spec.inputs.text_len, spec.inputs.text_dim)
        context[:, PROMPT_TOKENS:] = 0
        return {"context": context, "context_mask": context.new_ones(context.shape[:2], dtype=torch.bool)}

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)
