"""The encoder of Wan2.2's VAE, run on diffusers' weights but without its chunks and caches.

Channels stay last, as the fast convolutions want them, and nothing is kept between calls, so it can be compiled.
A clip is a list: its first frame [B, 1, H, W, C] and, if there are more, the rest [B, T, H, W, C].
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Clip = list[Tensor]
Layer = Any  # one of diffusers' modules


def use_channels_last(encoder: nn.Module) -> None:
    """Lays out the weights of `encoder` with channels last. Call it once, before `encode`."""
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
        if isinstance(layer, nn.Conv3d):
            last_tap = layer.weight[:, :, -1].contiguous(memory_format=torch.channels_last)
            layer.register_buffer("last_tap", last_tap, persistent=False)
            layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last_3d)


def encode(vae: Layer, video: Tensor) -> Tensor:
    """Encodes `video`, uint8 [B, 3, F, H, W], and returns the mean of the posterior of `vae` with channels last."""
    encoder = vae.encoder
    patches = video.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).permute(0, 2, 3, 5, 1, 6, 4).flatten(4)
    scaled = (patches / 127.5 - 1).to(encoder.conv_in.weight.dtype)
    clip = [scaled[:, :1], scaled[:, 1:]] if scaled.shape[1] > 1 else [scaled]
    clip = _causal_conv(encoder.conv_in, clip)
    for block in encoder.down_blocks:
        clip = _down_block(block, clip)
    before, after = encoder.mid_block.resnets
    clip = [_call_channels_first(encoder.mid_block.attentions[0], x) for x in _residual(before, clip)]
    clip = _causal_conv(encoder.conv_out, _norm_silu(encoder.norm_out, _residual(after, clip)))
    return torch.cat(_pointwise_conv(vae.quant_conv, clip), 1).chunk(2, -1)[0]


def _down_block(block: Layer, clip: Clip) -> Clip:
    shortcut = [_call_channels_first(block.avg_shortcut, x) for x in clip]
    for resnet in block.resnets:
        clip = _residual(resnet, clip)
    if block.downsampler is not None:
        conv = block.downsampler.resample[1]
        clip = [_conv2d(F.pad(x, (0, 0, 0, 1, 0, 1)), conv.weight, conv.bias, stride=2) for x in clip]
        if block.downsampler.mode == "downsample3d" and len(clip) > 1:
            clip[1] = _conv3d(block.downsampler.time_conv, clip)
    return _add(clip, shortcut)


def _residual(block: Layer, clip: Clip) -> Clip:
    shortcut = clip if block.in_dim == block.out_dim else _pointwise_conv(block.conv_shortcut, clip)
    clip = _causal_conv(block.conv1, _norm_silu(block.norm1, clip))
    return _add(_causal_conv(block.conv2, _norm_silu(block.norm2, clip)), shortcut)


def _norm_silu(norm: Layer, clip: Clip) -> Clip:
    # Wan divides by the length of the vector, but by no less than 1e-12.
    return [F.silu(F.rms_norm(x, x.shape[-1:], norm.gamma.flatten(), 1e-24 / x.shape[-1]), inplace=True) for x in clip]


def _causal_conv(conv: Layer, clip: Clip) -> Clip:
    """A causal 3×3×3 convolution. On the first frame, two of its three time taps see zeros: it is 2-D there."""
    first = _conv2d(clip[0], conv.last_tap, conv.bias, padding=1)
    if len(clip) == 1:
        return [first]
    return [first, _conv3d(conv, [torch.zeros_like(clip[0]), *clip], padding=1)]


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    frames = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), weight, bias, stride, padding)
    return frames.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])


def _conv3d(conv: Layer, parts: list[Tensor], padding: int = 0) -> Tensor:
    joined = torch.cat(parts, 1).movedim(4, 1)
    return F.conv3d(joined, conv.weight, conv.bias, conv.stride, (0, padding, padding)).movedim(1, 4)


def _pointwise_conv(conv: Layer, clip: Clip) -> Clip:
    """A 1×1×1 convolution."""
    return [F.linear(x, conv.weight.flatten(1), conv.bias) for x in clip]


def _add(clip: Clip, other: Clip) -> Clip:
    return [x.add_(y) for x, y in zip(clip, other, strict=True)]


def _call_channels_first(layer: Layer, x: Tensor) -> Tensor:
    return layer(x.movedim(4, 1)).movedim(1, 4).contiguous()
