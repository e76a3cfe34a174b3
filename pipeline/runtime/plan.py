"""What some settings will need in memory, traffic and storage, worked out from the model's shapes."""

import math
from contextlib import suppress
from itertools import product
from typing import Any

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.settings import Settings
from wamkit.configs.spec import HORIZON, LATENT_CHANNELS, LATENT_FRAMES, Encoders, Inputs, ModelSpec, Tile
from wamkit.data_prep.encoders import TINY
from wamkit.data_prep.encoders.tiny import TEXT_DIM
from wamkit.data_prep.encoders.weights import UMT5_WIDTH
from wamkit.data_prep.shards import ShardSet
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS
from wamkit.pipeline.model.weights import weight_table
from wamkit.pipeline.runtime.counts import training_flops, video_tokens
from wamkit.pipeline.training.schedule import Batching, count_steps, plan_batches, zero_stage

USABLE = 0.9  # of a GPU's memory; the rest goes to CUDA itself and to fragments
TAR_BYTES = 2400  # for each window: headers, padding and its label


def assumed_inputs(settings: Settings) -> Inputs:
    """For when there is no data: the preset's cameras, or one, and LIBERO's action and state."""
    prepare = settings.prepare
    return Inputs(
        tiles=prepare.tiles or (Tile(camera="camera", height=prepare.tile_height, width=prepare.tile_width),),
        fps=20,
        encoders=Encoders(name=prepare.encoders),
        prompt=prepare.prompt,
        text_len=prepare.text_len,
        text_dim=TEXT_DIM if prepare.encoders == TINY else UMT5_WIDTH,
        action_dim=7,
        state_dim=8,
    )


def estimate(settings: Settings, world: int, gpu_gb: float = 80) -> dict[str, Any]:
    batching = plan_batches(settings, world)
    dataset = TrainingData(settings.data, settings.run.seed) if settings.data.shards else None
    spec = ModelSpec.unscaled(settings.model.architecture, dataset.inputs if dataset else assumed_inputs(settings))
    sizes = _Sizes(spec, settings, world)
    width, trained = DTYPES[settings.train.weights].itemsize, sizes.trained
    memory, offloaded = sizes.memory(settings)
    return {
        "parameters": sizes.total,
        "trained_parameters": trained,
        "processes": world,
        "micro_batch": batching.micro_batch,
        "accumulation": batching.accumulation,
        "steps": count_steps(settings.train, dataset.epoch_size) if dataset else settings.train.steps,
        "tflop_per_sample": round(training_flops(spec, settings.train.action_draws) / 1e12, 4),
        "memory_gb": _gb(memory | {"total": sum(memory.values())}),
        "host_memory_gb": _gb({"saving": 12 * trained / world, "offload": offloaded}),
        "sent_gb_per_step": _gb(sizes.traffic(settings)),
        "storage_gb": _gb(
            {
                **_shard_bytes(spec.inputs, dataset),
                "checkpoint": 12 * trained,
                # A new checkpoint is whole before the oldest goes. LoRA's frozen weights are stored once.
                "run_at_most": 12 * trained * (settings.checkpoint.keep + 1) + width * (sizes.total - trained),
                "model": width * sizes.total,
            }
        ),
        "gpu_gb": gpu_gb,
        "changes_to_fit": sizes.changes_to_fit(settings, USABLE * gpu_gb * 1e9),
    }


class _Sizes:
    def __init__(self, spec: ModelSpec, settings: Settings, world: int) -> None:
        self.spec, self.world = spec, world
        table = weight_table(model_to_train(spec, settings))
        self._weights = [(len(weight.parts) * math.prod(weight.shape), weight) for weight in table]
        self.total = sum(size for size, _ in self._weights)
        self.trained = sum(size for size, weight in self._weights if not weight.frozen)

    def _held(self, tensor: int) -> tuple[float, float]:
        """The values that a tensor-parallel rank holds, and those of them that it trains."""
        held = [(size if w.split_axis is None else size / tensor, w.frozen) for size, w in self._weights]
        return sum(size for size, _ in held), sum(size for size, frozen in held if not frozen)

    def memory(self, settings: Settings) -> tuple[dict[str, float], float]:
        """Bytes on each GPU, and offloaded to the host."""
        batching, parallel = plan_batches(settings, self.world), settings.parallel
        (held, trained), width = self._held(parallel.tensor), DTYPES[settings.train.weights].itemsize
        share = trained / batching.data_ranks
        # Float32 masters and Adam's two moments; without ZeRO the weights are the masters.
        optimizer = 12 * share if zero_stage(settings, batching) else 8 * trained
        on_gpu = {
            "weights": width * held / (batching.data_ranks if parallel.zero == 3 else 1),
            "gradients": 4 * _gradient_values(settings, batching, trained),
            "optimizer": 0 if parallel.offload else optimizer,
            "activations": width * batching.micro_batch * self._activations(settings),
            # Buckets being reduced, in float32, and under ZeRO 3 the layers being used.
            "buffers": min(parallel.bucket, held) * (8 + (4 * width if parallel.zero == 3 else 0)),
        }
        return on_gpu, optimizer + 8 * share if parallel.offload else 0

    def _activations(self, settings: Settings) -> float:
        """Values that blocks keep of a sample for the backward pass."""
        a, tensor, draws = self.spec.architecture, settings.parallel.tensor, settings.train.action_draws
        inner, compiled = a.heads * a.head_dim / tensor, settings.compiles_on("cuda")
        video, actions = _tokens(settings, self.spec)
        seen = video_tokens(self.spec) / (1 if a.row.sees_future else LATENT_FRAMES)
        # How many tensors of each width a token keeps. Uncompiled, those of the q and k norms are in float32.
        # The compiler cannot see through a sum over tensor-parallel peers, so it keeps more around each.
        widths, inners, ffns = (6 if tensor == 1 else 10, 10, 1) if compiled else (10, 21, 2)
        inside = video * (widths * a.width + inners * inner + ffns * a.ffn / tensor)
        inside += actions * (widths * a.action_width + (inners - 1) * inner + ffns * a.action_ffn / tensor)
        # A copy of the video's keys and values for each draw; compiled blocks make several again rather than keep them.
        inside += 0 if compiled and draws > 1 else 2 * draws * seen * inner
        # Both experts' keys and values of the context, and the distinct rows that they are made from.
        text_len = self.spec.inputs.text_len
        context = 4 * inner * (text_len + 1 + (1 if compiled else 2) * min(PROMPT_TOKENS, text_len))
        if not settings.train.activation_checkpointing:
            return a.layers * (inside + context)
        # Each block's inputs. The video's values are a slice of q, k and v together, and hold all three.
        return inside + a.layers * (context + video * (a.width + 4 * inner) + actions * a.action_width)

    def traffic(self, settings: Settings) -> dict[str, float]:
        batching, parallel, a = plan_batches(settings, self.world), settings.parallel, self.spec.architecture
        (held, trained), width = self._held(parallel.tensor), DTYPES[settings.train.weights].itemsize
        # A ring sends (n − 1)/n of the values in a reduce-scatter or an all-gather; an all-reduce is one of each.
        passes = batching.accumulation if parallel.zero > 1 else 1
        if parallel.zero == 3:
            ring = passes * (4 * trained + 2 * width * held)
        else:
            ring = passes * 8 * trained + (width * trained if parallel.zero else 0)
        # Three all-reduces of every token in a layer's forward pass, and three in its backward pass.
        video, actions = _tokens(settings, self.spec)
        summed = 12 * a.layers * (video * a.width + actions * a.action_width)
        return {
            "data_parallel": ring * (1 - 1 / batching.data_ranks),
            "tensor_parallel": width
            * summed
            * batching.micro_batch
            * batching.accumulation
            * (1 - 1 / parallel.tensor),
        }

    def changes_to_fit(self, settings: Settings, room: float) -> list[str] | None:
        """The overrides that cost least speed and fit: none if the settings do, and None if nothing does."""
        if sum(self.memory(settings)[0].values()) <= room:
            return []
        # The last of these costs least, and so varies first.
        options = {
            ("parallel", "offload"): (False, True),
            ("parallel", "tensor"): (1, 2, 4, 8),
            ("train", "activation_checkpointing"): (False, True),
            ("parallel", "zero"): (2, 3, 1),
            ("train", "max_micro_batch"): (16, 8, 4, 2, 1),
        }
        given = settings.model_dump()
        for choice in product(*options.values()):
            values = settings.model_dump()
            changes = dict(zip(options, choice, strict=True)) | {("train", "micro_batch"): None}
            for (section, name), value in changes.items():
                values[section][name] = value
            with suppress(UserError):  # a layout that cannot work
                if sum(self.memory(validate(Settings, values))[0].values()) <= room:
                    words = {key: "null" if value is None else str(value).lower() for key, value in changes.items()}
                    return [f"{s}.{n}={words[s, n]}" for (s, n), value in changes.items() if value != given[s][n]]
        return None


def _gradient_values(settings: Settings, batching: Batching, trained: float) -> float:
    """Float32 sums on each GPU, as DeepSpeed keeps them."""
    parallel, share = settings.parallel, trained / batching.data_ranks
    if not parallel.offload:
        return trained if parallel.zero < 2 else share
    if parallel.zero == 3:
        return 0
    # ZeRO 1 and 2 offload a rank's share only once it is summed, and ZeRO 1 reduces nothing before the last pass.
    return share + (trained if parallel.zero == 1 and batching.accumulation > 1 else 0)


def _tokens(settings: Settings, spec: ModelSpec) -> tuple[int, int]:
    """Those of a sample that pass through each expert. The ablations of `model.future` take a second video pass."""
    passes = 1 if spec.architecture.future == "noise" else 2
    return passes * video_tokens(spec), settings.train.action_draws * HORIZON


def _shard_bytes(inputs: Inputs, dataset: TrainingData | None) -> dict[str, float]:
    latents = 2 * LATENT_CHANNELS * LATENT_FRAMES * math.prod(inputs.latent_size)
    window = latents + 4 * (HORIZON * inputs.action_dim + inputs.state_dim) + TAR_BYTES
    if dataset is None:
        return {"shards_per_million_windows": 1e6 * window}
    text = 2 * min(PROMPT_TOKENS, inputs.text_len) * inputs.text_dim
    sources = ShardSet(dataset.url, dataset.version).manifest.sources
    return {"shards": sum(source.windows * window + source.instructions * text for source in sources)}


def _gb(sizes: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{size / 1e9:.3g}") for name, size in sizes.items()}
