"""Runs an expert's blocks on fused kernels, for acting. Shape letters are in ../batch.py.

The result is that of `Block.forward` up to rounding, and tests/test_fused.py holds it to that.
"""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from wamkit.pipeline.model.attention import KeysValues
from wamkit.pipeline.model.block import Block
from wamkit.pipeline.model.experts import ActionExpert, Expert, TimeConditioning
from wamkit.pipeline.model.fused.attention import AttentionTiling, Projection, attend_fused
from wamkit.pipeline.model.fused.folded_norm import FoldedNorm
from wamkit.pipeline.model.fused.linear import LinearTiling, linear_gelu, linear_in_parts, linear_with_squares
from wamkit.pipeline.model.fused.norm import add_and_norm, norm_heads
from wamkit.pipeline.model.fused.quantize import fp8_linear

FEW_ROWS = 64  # With more actions than this in a batch, the products are left to cuBLAS.
TILE = 128  # All of these tilings divide it.
QKV = LinearTiling(outputs=64, inputs=128, stages=4)
CROSS_Q = FFN_UP = LinearTiling(outputs=32, inputs=128, stages=4)
SELF_OUT = LinearTiling(outputs=16, inputs=128, stages=6)
CROSS_OUT = LinearTiling(outputs=64, inputs=128, stages=3, splits=8)
FFN_DOWN = LinearTiling(outputs=64, inputs=128, stages=4, splits=8)


class FusedLayers:
    """Stands in for all blocks of an expert. The matrix products are cuBLAS's, and the rest is fused.

    Args:
        blocks: The expert's blocks, whose weights must not change afterwards. They may be quantized.
    """

    attention_tiling = AttentionTiling(queries=64, keys=64, stages=3)

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.head_dim = blocks[0].self_attn.norm_q.head_dim
        self.is_fp8 = hasattr(blocks[0].ffn[0].weight, "qdata")
        self.modulation = torch.stack([block.modulation.detach() for block in blocks]).float()  # [layers, 1, 6, D]
        self.modulation[:, :, 1::3] += 1  # A norm's result is multiplied by 1 + scale.

    def __call__(
        self,
        x: Tensor,
        time: TimeConditioning,
        context_kv: Iterable[KeysValues],
        video_kv: Sequence[KeysValues] | None = None,
        kv_only_groups: int = 0,
        is_prefix: Tensor | None = None,
    ) -> tuple[Tensor, list[KeysValues]]:
        """Does what `Expert._run_blocks` does, for a batch whose samples share one `time`, as they do in a sampler."""
        batch, groups, tokens, _ = x.shape
        if len(time.modulation) > 1 or (video_kv and groups > 1):
            raise ValueError("fused layers only act: all samples must share a time, and have one chunk each")
        stream = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        modulation = self.modulation + time.modulation[0]
        rope = time.rope.contiguous()
        is_prefix = None if is_prefix is None else is_prefix.contiguous()

        def norm(update: Tensor | None, gate: Tensor | None, shift: Tensor | None, scale: Tensor | None) -> Tensor:
            return add_and_norm(stream, update, gate, shift, scale, x.dtype, is_prefix)

        layer_kvs = []
        # Each residual is added by the norm that comes after it, so a layer's last one is added in the next layer.
        update = gate = None
        for layer, (block, context) in enumerate(zip(self.blocks, context_kv, strict=True)):
            attn_shift, attn_scale, attn_gate, ffn_shift, ffn_scale, ffn_gate = modulation[layer].unbind(1)
            own, cross = block.self_attn, block.cross_attn

            normed = norm(update, gate, attn_shift, attn_scale)
            qkv = self._project(normed, own.qkv, [own.norm_q.weight, own.norm_k.weight], rope, batch)
            layer_kvs.append(KeysValues(qkv.heads[:, :, 1], qkv.heads[:, :, 2]))
            if kv_only_groups == groups and layer == len(self.blocks) - 1:
                continue
            attended = attend_fused(qkv, video_kv[layer] if video_kv else None, tokens, self.attention_tiling)

            q = self._cross_queries(layer, attended, stream, attn_gate, is_prefix)
            attended = attend_fused(q, context, tokens, self.attention_tiling)

            normed = norm(self._output(attended, cross.o), None, ffn_shift, ffn_scale)
            update = self._feed_forward(normed, block.ffn)
            gate = ffn_gate
        if kv_only_groups < groups:
            x = norm(update, gate, None, None).view_as(x)
        return x[:, kv_only_groups:], layer_kvs

    def _project(
        self, x: Tensor, layer: nn.Linear, weights: list[Tensor], rope: Tensor | None, batch: int
    ) -> Projection:
        heads = self._split_heads(self._linear(x, layer), weights[0], batch)
        norm_heads(heads, weights, rope)
        return Projection(heads, None, weights, None)

    def _cross_queries(
        self, layer: int, attended: Tensor, stream: Tensor, gate: Tensor, is_prefix: Tensor | None
    ) -> Projection:
        """Adds the output of self-attention to the `stream`, and returns the queries for cross-attention."""
        block = self.blocks[layer]
        cross = block.cross_attn
        update = self._output(attended, block.self_attn.o)
        normed = add_and_norm(stream, update, gate, block.norm3.bias, block.norm3.weight, attended.dtype, is_prefix)
        return self._project(normed, cross.q, [cross.norm_q.weight], None, len(stream))

    def _output(self, attended: Tensor, layer: nn.Linear) -> Tensor:
        return self._linear(attended, layer)[None]

    def _feed_forward(self, x: Tensor, ffn: Any) -> Tensor:
        up, gelu, down = ffn
        if self.is_fp8:
            return fp8_linear(fp8_linear(x, up), down, gelu_first=True)[None]
        if x.is_cuda:  # cuBLAS applies the tanh form of GELU, but on a CPU this operator takes the exact one.
            return down(torch._addmm_activation(up.bias, x, up.weight.T, use_gelu=True))[None]
        return down(gelu(up(x)))[None]

    def _linear(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return fp8_linear(x, layer) if self.is_fp8 else layer(x)

    def _split_heads(self, projected: Tensor, weight: Tensor, batch: int) -> Tensor:
        return projected.view(batch, len(projected) // batch, -1, len(weight) // self.head_dim, self.head_dim)


class FewRowLayers(FusedLayers):
    """The same for a chunk or two of actions, where a product takes no longer than it takes to read its weights.

    The keys that it returns are not normalised, so it does not suit the video expert.
    """

    attention_tiling = AttentionTiling(queries=16, keys=64, stages=3)

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__(blocks)
        with torch.no_grad():
            self._folded = [FoldedNorm(block.self_attn.o, block.norm3, block.cross_attn.q) for block in blocks]

    def _project(
        self, x: Tensor, layer: nn.Linear, weights: list[Tensor], rope: Tensor | None, batch: int
    ) -> Projection:
        projected, squares = linear_with_squares(x, layer, QKV)
        return Projection(self._split_heads(projected, weights[0], batch), squares, weights, rope)

    def _cross_queries(
        self, layer: int, attended: Tensor, stream: Tensor, gate: Tensor, is_prefix: Tensor | None
    ) -> Projection:
        projected, squares = self._folded[layer](attended, stream, gate, is_prefix, (SELF_OUT, CROSS_Q))
        weight = self.blocks[layer].cross_attn.norm_q.weight
        return Projection(self._split_heads(projected, weight, len(stream)), squares, [weight], None)

    def _output(self, attended: Tensor, layer: nn.Linear) -> Tensor:
        return linear_in_parts(attended, layer, CROSS_OUT)

    def _feed_forward(self, x: Tensor, ffn: Any) -> Tensor:
        up, _, down = ffn
        return linear_in_parts(linear_gelu(x, up, FFN_UP), down, FFN_DOWN)


def can_fuse(expert: Expert) -> bool:
    """Returns whether the kernels suit `expert`. They are for bf16, since Triton multiplies float32 inexactly."""
    return expert.sizes.head_dim in (32, 64, 128) and expert.blocks[0].modulation.dtype == torch.bfloat16


def fuse(expert: Expert, action_rows: int) -> FusedLayers:
    """Returns the fused layers that suit `expert`, for batches that hold `action_rows` actions in all."""
    sizes = expert.sizes
    is_tiled = not any(size % TILE for size in (sizes.width, sizes.ffn, sizes.inner_dim))
    has_few_rows = isinstance(expert, ActionExpert) and action_rows <= FEW_ROWS
    return (FewRowLayers if is_tiled and has_few_rows else FusedLayers)(cast(list[Block], list(expert.blocks)))
