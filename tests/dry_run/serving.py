"""On the stand-in: a server with encoders of their real size. Usage: serving.py OUT.json MAX_BATCH [KEY=VALUE...]"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import null_cuda
import torch
from compiling import compiled_so_far, graph_breaks
from transformers import UMT5Config, UMT5EncoderModel

from wamkit.configs.load import load_settings
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import ModelSpec
from wamkit.data_prep.encoders import wan
from wamkit.pipeline.bench import shapes
from wamkit.pipeline.bench.encoders import random_vae
from wamkit.pipeline.inference.client import RemotePolicy
from wamkit.pipeline.inference.server import Server
from wamkit.pipeline.runtime.plan import assumed_inputs

GPU = torch.device("cuda", 0)
UMT5_XXL = UMT5Config(vocab_size=256384, d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64)
VAE_DECODER_WIDTH = 256


class Umt5ByWords(wan.Umt5):
    def _tokenize(self, prompt):
        return [1] * len(prompt.split())


def full_size_policy(settings):
    inputs = assumed_inputs(settings).model_copy(update={"prompt": "{task}"})
    spec = ModelSpec.unscaled(settings.model.architecture, inputs)
    with torch.device("meta"):
        umt5 = UMT5EncoderModel(UMT5_XXL).bfloat16().to_empty(device=GPU).eval()
    umt5.tie_weights()
    vae = random_vae("meta", VAE_DECODER_WIDTH).bfloat16().to_empty(device=GPU)
    with (
        patch.object(wan.AutoencoderKLWan, "from_pretrained", return_value=vae),
        patch.object(wan.UMT5EncoderModel, "from_pretrained", return_value=umt5),
        patch.object(wan.AutoTokenizer, "from_pretrained"),
    ):
        video, text = wan.WanCodec(Path(), GPU), Umt5ByWords(Path(), inputs.prompt, inputs.text_len, GPU)
    with (
        patch.object(shapes, "random_codec", return_value=video),
        patch.object(shapes, "RandomText", return_value=text),
    ):
        return shapes.random_policy(settings, spec, GPU)


def count_captures(policy, stack, out):
    """Notes the launches of the last graph that is captured, which is for a batch of one, and of its action layers."""
    figures, steps, real = {}, [], policy.executor.graphs._act

    def act(*arguments):
        before = null_cuda.counts()
        with null_cuda.logged(out.with_suffix(".launches.tsv")) as log:
            actions = real(*arguments)
        figures["launches"] = (null_cuda.counts() - before).captured
        figures["action_layer_launches"] = (steps[-1] - steps[-2]).captured // len(expert.blocks)
        figures["fp8_products"] = log["product", "fp8"]
        return actions

    expert = policy.model.action
    stack.enter_context(expert.register_forward_pre_hook(lambda *_: steps.append(null_cuda.counts())))
    stack.enter_context(expert.register_forward_hook(lambda *_: steps.append(null_cuda.counts())))
    stack.enter_context(patch.object(policy.executor.graphs, "_act", act))
    return figures


def ask(url, spec, lengths):
    images, state, *_ = shapes.random_observation(spec)
    with closing(RemotePolicy(url)) as robot:
        for words in lengths:
            robot.infer({"images": images, "state": state, "prompt": "go " * words})


def main(out, max_batch, *overrides):
    policy, max_batch = full_size_policy(load_settings("libero", overrides)), int(max_batch)
    spec, server = policy.spec, Server(policy.spec, ServeSettings(port=0, max_batch=max_batch))
    with ExitStack() as stack:
        figures = count_captures(policy, stack, out)
        stack.enter_context(server.running(policy))
        warm, compiled = null_cuda.counts(), compiled_so_far()
        with ThreadPoolExecutor(max_batch) as robots:
            lengths = [range(first + 1, spec.inputs.text_len + 1, max_batch) for first in range(max_batch)]
            list(robots.map(lambda these: ask(server.url, spec, these), lengths))
    for size in range(1, max_batch + 2):
        policy.act_batch([shapes.random_observation(spec)] * size)

    before = null_cuda.counts()
    prefix = [[0] * spec.inputs.action_dim] * spec.architecture.max_delay
    policy.act(*shapes.random_observation(spec)._replace(prev_chunk_left_over=prefix, inference_delay=len(prefix)))
    call = null_cuda.counts() - before
    figures |= {
        "fast_paths": {size: graph.fast_paths for size, graph in policy.executor.graphs.sizes.items()},
        "launches_a_call": call.launches,
        "replays_a_call": call.replays,
        "waits_a_call": call.waits,
        "stray_launches": warm.stray,
        "graph_breaks": graph_breaks(),
        "compiled_later": sum(compiled_so_far()) - sum(compiled),
        "captured_later": (null_cuda.counts() - warm).captured,
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
        "reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
        "text_encoder_gb": round(sum(weight.nbytes for weight in policy.text.model.parameters()) / 1e9, 2),
    }
    out.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
