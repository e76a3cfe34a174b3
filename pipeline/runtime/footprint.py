"""Works out how much GPU memory and network traffic a training step takes in a parallel layout."""

import copy
import json
import math
from contextlib import suppress
from itertools import product

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS
from wamkit.pipeline.model.weights import WeightInfo, weight_table
from wamkit.pipeline.runtime.counts import video_tokens
from wamkit.pipeline.training.flat_weights import layer_of
from wamkit.pipeline.training.schedule import Batching, plan_batches, uses_flat_weights, zero_stage

STATE_BYTES = 12  # A trained parameter has a float32 master and Adam's two moments.

# These settings trade speed for memory. The last costs the least speed, and so it varies first.
MEMORY_OPTIONS = {
    ("parallel", "offload"): (False, True),
    ("parallel", "tensor"): (1, 2, 4, 8),
    ("train", "activation_checkpointing"): (False, True),
    ("parallel", "zero"): (2, 3, 1),
    ("train", "max_micro_batch"): (16, 8, 4, 2, 1),
    ("train", "micro_batch"): (None,),
}


class Footprint:
    """Estimates the memory and traffic of one model. Each method takes settings, so that layouts can be compared.

    Args:
        spec: The architecture, and the sizes of the inputs.
        settings: Decides which parameters are trained.
        world: The number of processes.
    """

    def __init__(self, spec: ModelSpec, settings: Settings, world: int) -> None:
        self._spec = spec
        self._world = world
        self._all = weight_table(model_to_train(spec, settings))
        self._trained = [weight for weight in self._all if not weight.frozen]
        self.parameters = sum(map(_size, self._all))
        self.trained_parameters = sum(map(_size, self._trained))

    def on(self, world: int) -> "Footprint":
        """Returns the footprint of the same model on another number of processes."""
        other = copy.copy(self)
        other._world = world
        return other

    def memory(self, settings: Settings) -> tuple[dict[str, float], float]:
        """Returns the bytes on each GPU by their use, and the bytes that each rank offloads to the host."""
        batching = plan_batches(settings, self._world)
        parallel = settings.parallel
        itemsize = DTYPES[settings.train.weights].itemsize
        held = _values_per_peer(self._all, parallel.tensor)
        trained = _values_per_peer(self._trained, parallel.tensor)
        share = trained / batching.data_ranks
        # Without ZeRO the weights are their own masters, which leaves Adam's two moments.
        optimizer = STATE_BYTES * share if zero_stage(settings, batching) else 8 * trained
        # Buffers hold the buckets that are being reduced, in float32, and under ZeRO 3 the layers in use.
        buffer_bytes = 8 + 4 * itemsize if parallel.zero == 3 else 8
        weights = held / batching.data_ranks if parallel.zero == 3 else held
        if uses_flat_weights(settings) and batching.data_ranks > 1:
            weights += share  # The whole weights are gathered from these.
        bucket = parallel.bucket
        if uses_flat_weights(settings):  # A flat parameter holds at least one layer.
            layer = [weight for weight in self._trained if weight.expert == "video" and layer_of(weight) == 0]
            bucket = max(bucket, round(_values_per_peer(layer, parallel.tensor)))
        on_gpu = {
            "weights": itemsize * weights,
            "gradients": 4 * _gradient_values(settings, batching, trained),
            "optimizer": 0 if parallel.offload else optimizer,
            "activations": itemsize * batching.micro_batch * self._activation_values(settings),
            "buffers": min(bucket, held) * buffer_bytes,
        }
        if settings.distills:
            on_gpu["teacher"] = itemsize * trained
            # It is kept in float32, and run in the type of the weights.
            on_gpu["moving_average"] = (4 if itemsize == 4 else 4 + itemsize) * trained
        offloaded = optimizer + 8 * share if parallel.offload else 0
        return on_gpu, offloaded

    def traffic(self, settings: Settings) -> dict[str, float]:
        """Returns the bytes that each rank sends in a step, to its data-parallel and its tensor-parallel peers."""
        batching = plan_batches(settings, self._world)
        parallel = settings.parallel
        model = self._spec.architecture
        itemsize = DTYPES[settings.train.weights].itemsize
        held = _values_per_peer(self._all, parallel.tensor)
        trained = _values_per_peer(self._trained, parallel.tensor)

        reductions = batching.accumulation if parallel.zero > 1 else 1
        gradient_bytes = DTYPES[parallel.communication].itemsize * trained
        if parallel.zero == 3:
            data_bytes = reductions * (gradient_bytes + 2 * itemsize * held)
        elif uses_flat_weights(settings):
            data_bytes = reductions * (gradient_bytes + itemsize * trained)
        else:
            data_bytes = reductions * 2 * gradient_bytes + (itemsize * trained if parallel.zero else 0)
        # Every token is all-reduced three times in a layer's forward pass, and three times in its backward pass.
        video, actions = self._tokens(settings)
        video_passes = 1 if settings.model.freeze_video else 2
        values_per_sample = 6 * model.layers * (video_passes * video * model.width + 2 * actions * model.action_width)
        tensor_bytes = itemsize * values_per_sample * batching.micro_batch * batching.accumulation
        # A ring sends (n − 1)/n of the values in a reduce-scatter or an all-gather. An all-reduce is one of each.
        return {
            "data_parallel": data_bytes * (1 - 1 / batching.data_ranks),
            "tensor_parallel": tensor_bytes * (1 - 1 / parallel.tensor),
        }

    def changes_to_fit(self, settings: Settings, gpu_bytes: float) -> list[str] | None:
        """Returns the overrides that fit the run into `gpu_bytes` at the least cost in speed, or None if none do.

        The list is empty if `settings` fit as they are.
        """
        if self.fits(settings, gpu_bytes):
            return []
        for choice in product(*MEMORY_OPTIONS.values()):
            values = settings.model_dump()
            overrides = []
            for (section, name), value in zip(MEMORY_OPTIONS, choice, strict=True):
                if values[section][name] != value:
                    values[section][name] = value
                    overrides.append(f"{section}.{name}={json.dumps(value)}")
            with suppress(UserError):  # This layout cannot work.
                if self.fits(validate(Settings, values), gpu_bytes):
                    return overrides
        return None

    def fits(self, settings: Settings, gpu_bytes: float) -> bool:
        """Returns whether a run with those `settings` takes at most `gpu_bytes` on each GPU."""
        on_gpu, _ = self.memory(settings)
        return sum(on_gpu.values()) <= gpu_bytes

    def _tokens(self, settings: Settings) -> tuple[int, int]:
        """Returns how many tokens of a sample pass through the video expert, and through the action expert."""
        video_passes = 1 if self._spec.architecture.future == "noise" else 2  # The ablations take a second pass.
        inputs = self._spec.inputs
        actions = settings.train.action_draws * inputs.horizon if inputs.action_dim else 0
        return video_passes * video_tokens(self._spec), actions

    def _activation_values(self, settings: Settings) -> float:
        """Returns how many values the blocks keep of one sample for the backward pass."""
        model = self._spec.architecture
        tensor_size = settings.parallel.tensor
        draws = settings.train.action_draws
        compiled = settings.compiles_on("cuda")
        inner = model.heads * model.head_dim / tensor_size
        video, actions = self._tokens(settings)

        # A token keeps this many tensors of the model's width, of the attention's width and of the ffn's width.
        if compiled:
            # The compiler cannot see through a sum over tensor-parallel peers, so it keeps more around each.
            widths = 6 if tensor_size == 1 else 10
            inners, ffns = 10, 1
        else:
            widths, inners, ffns = 10, 21, 2  # Those of the q and k norms are in float32, and count twice.
        video_block = video * (widths * model.width + inners * inner + ffns * model.ffn / tensor_size)
        block = actions * (widths * model.action_width + (inners - 1) * inner + ffns * model.action_ffn / tensor_size)
        # Each draw has a copy of the video's keys and values. Compiled blocks recompute them if there are several.
        if actions and not (compiled and draws > 1):
            visible_share = 1 if model.row.sees_future else 1 / self._spec.inputs.latent_frames
            block += 2 * draws * visible_share * video_tokens(self._spec) * inner

        # These are one expert's keys and values of the context, and the distinct rows that they are made from.
        text_len = self._spec.inputs.text_len
        context = 2 * inner * (text_len + 1 + (1 if compiled else 2) * min(PROMPT_TOKENS, text_len))
        # The video's values are a slice of the fused q, k and v, and hold all three.
        video_kv = 4 * video * inner
        checkpointing = settings.train.activation_checkpointing  # It keeps only each block's inputs.
        if settings.model.freeze_video:
            kept = actions * model.action_width if checkpointing else block
            return video_block + model.layers * (context + video_kv + kept)
        contexts = 2 * context if actions else context
        if not checkpointing:
            return model.layers * (video_block + block + contexts)
        inputs = video * model.width + actions * model.action_width
        return video_block + block + model.layers * (contexts + video_kv + inputs)


def _size(weight: WeightInfo) -> int:
    return len(weight.parts) * math.prod(weight.shape)


def _values_per_peer(weights: list[WeightInfo], tensor_size: int) -> float:
    """Returns how many values of `weights` each of `tensor_size` tensor-parallel peers holds."""
    return sum(_size(weight) / (1 if weight.split_axis is None else tensor_size) for weight in weights)


def _gradient_values(settings: Settings, batching: Batching, trained: float) -> float:
    """Returns how many float32 gradient sums DeepSpeed keeps on each GPU, of a rank's `trained` values."""
    parallel = settings.parallel
    share = trained / batching.data_ranks
    if not parallel.offload:
        return trained if parallel.zero < 2 else share
    if parallel.zero == 3:
        return 0
    # ZeRO 1 and 2 offload a rank's share only once it is summed, and ZeRO 1 reduces nothing before the last pass.
    return share + (trained if parallel.zero == 1 and batching.accumulation > 1 else 0)
