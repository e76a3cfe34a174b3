"""Times the fused action layers with other tilings, one at a time, and prints each one's microseconds a layer as JSON.

The best of each is kept while the next is tried. To adopt one, write it into pipeline/model/fused/layers.py.
"""

import argparse
import json

import torch

from wamkit.pipeline.bench import shapes
from wamkit.pipeline.bench.measure import device_name, rounded
from wamkit.pipeline.inference.graphs import GraphRecorder
from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.fused import layers
from wamkit.pipeline.model.fused.attention import AttentionTiling
from wamkit.pipeline.model.fused.linear import LinearTiling
from wamkit.pipeline.runtime.counts import video_tokens
from wamkit.pipeline.runtime.device import choose_device

WIDE = [LinearTiling(outputs, 128, stages) for outputs in (32, 64) for stages in (3, 4, 6)]
NARROW = [LinearTiling(outputs, 128, 3, splits) for outputs in (32, 64) for splits in (4, 8, 12)]
ATTENTION = [AttentionTiling(queries, keys, 3) for queries in (16, 32, 64) for keys in (64, 128)]
CANDIDATES = [
    *((layers, name, WIDE) for name in ("QKV", "CROSS_Q", "FFN_UP")),
    *((layers, name, NARROW) for name in ("CROSS_OUT", "FFN_DOWN")),
    (layers, "SELF_OUT", [LinearTiling(outputs, 128, stages) for outputs in (16, 32) for stages in (4, 6)]),
    (layers.FewRowLayers, "attention_tiling", ATTENTION),
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes.add_settings(parser)
    settings, spec = shapes.read_settings(parser.parse_args(), "train.compile=false")
    device = choose_device("cuda")
    policy = shapes.random_policy(settings, spec, device)
    expert = policy.model.action
    policy.executor.sampler.use_fused_layers(1, video=False, action=True)

    def random_kv(tokens: int) -> list[KeysValues]:
        shape = (2, 1, tokens, expert.sizes.heads, expert.sizes.head_dim)
        return [KeysValues(*torch.randn(shape, device=device).bfloat16()) for _ in expert.blocks]

    actions = torch.randn(1, 1, spec.inputs.horizon, spec.inputs.action_dim, device=device)
    time = expert.time_conditioning(torch.ones(1, 1, device=device), spec.inputs.horizon)
    inputs = (actions, time, random_kv(spec.inputs.text_len + 1), random_kv(video_tokens(spec)))

    figures: dict[str, object] = {"device": device_name(device)}
    for owner, name, tilings in CANDIDATES:
        times = {}
        for tiling in dict.fromkeys([getattr(owner, name), *tilings]):  # The present one comes first.
            setattr(owner, name, tiling)
            recorder = GraphRecorder(device)
            ms = recorder.milliseconds(recorder.capture(lambda: expert(*inputs)))
            times[tiling] = rounded(1000 * ms / len(expert.blocks))
        setattr(owner, name, min(times, key=times.__getitem__))
        figures[name] = {str(tiling): microseconds for tiling, microseconds in times.items()}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
