import hashlib
import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from made_sources import run, windows
from PIL import Image
from support import DATA
from torch.nn.functional import avg_pool2d, pixel_unshuffle
from wan_folders import TEXT_DIM, make_wan_encoders

from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.configs.prepare import PROMPT
from wamkit.configs.spec import Encoders, Inputs, Tile
from wamkit.data_prep import worker
from wamkit.data_prep.encoders import fetch_encoders, identify_encoders, load_text_encoder, load_video_encoder
from wamkit.data_prep.images import tile_images

TINY = Encoders(name="tiny")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return make_wan_encoders(tmp_path_factory.mktemp("wan"))


def inputs_of(encoders, prompt="{task}", text_len=16):
    sizes = {"text_dim": 64, "action_dim": 1, "state_dim": 1}
    tiles = [Tile(camera="a", height=32, width=32)]
    return Inputs(tiles=tiles, fps=30, encoders=encoders, prompt=prompt, text_len=text_len, **sizes)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_tiles_are_resized_as_pillow_resizes_and_absent_ones_are_grey():
    image = noise(90, 130, 3).numpy()[::-1]  # a flipped view, as simulators give
    tiles = [Tile(camera="a", height=32, width=64), Tile(camera="b", height=32, width=64, top=32)]
    tiled = tile_images({"b": image, "unused": image}, tiles).permute(1, 2, 0).numpy().astype(int)
    assert np.abs(tiled[32:] - np.array(Image.fromarray(image).resize((64, 32), Image.BILINEAR))).max() <= 1
    assert (tiled[:32] == 128).all()


def test_the_tiny_codec_is_pooling_and_stacking():
    video, codec = noise(2, 3, 9, 32, 48), load_video_encoder(TINY, "cpu")
    cells = torch.stack([pixel_unshuffle(avg_pool2d(f / 127.5 - 1, 4), 4) for f in video.unbind(2)], 2)
    want = 2 * torch.stack([cells[:, :, 0], cells[:, :, 1:5].mean(2), cells[:, :, 5:].mean(2)], 2)
    latents = codec.encode(video)
    torch.testing.assert_close(latents, want)
    assert torch.equal(codec.encode(video[:, :, :1]), latents[:, :, :1])
    assert codec.decode(latents).shape == video.shape
    torch.testing.assert_close(codec.encode(codec.decode(latents)), latents, atol=0.008, rtol=0)


def test_tiny_text_tells_instructions_apart_and_never_changes():
    encoder = load_text_encoder(inputs_of(TINY), "cpu")
    texts = ["", "把杯子放在盘子上", "put a on b", "put b on a", " Put  A on\nb", "{task.__class__} " * 9]
    empty, chinese, ab, ba, untidy, long = encoder.embed(texts)
    assert [tuple(e.shape) for e in (empty, chinese, ab, long)] == [(1, 64), (9, 64), (5, 64), (16, 64)]
    assert torch.equal(ab, untidy)
    assert not torch.allclose(ab.float().sum(0), ba.float().sum(0), atol=0.1)
    assert encoder.is_cut(texts) == [False] * 5 + [True]
    # Stored shards and exported models hold these numbers.
    assert hashlib.sha256(torch.cat([ab, chinese]).float().numpy().tobytes()).hexdigest()[:16] == "8156b0ad7776d79f"


def pipeline_latents(folder, video):
    """What diffusers' own Wan2.2 pipeline makes of a video, uint8 [F, H, W, 3]."""
    from diffusers import AutoencoderKLWan, WanImageToVideoPipeline

    vae = AutoencoderKLWan.from_pretrained(folder / "vae")
    pipeline = WanImageToVideoPipeline(
        tokenizer=None, text_encoder=None, vae=vae, scheduler=None, expand_timesteps=True
    )
    height, width = video.shape[1:3]
    pixels = pipeline.video_processor.preprocess_video([Image.fromarray(frame) for frame in video], height, width)

    class Whole:
        """The pipeline takes an image and adds the axis of time; this has one already."""

        def unsqueeze(self, _):
            return pixels

    with torch.no_grad():
        return pipeline.prepare_latents(Whole(), 1, 48, height, width, len(video), torch.float32, "cpu")[1]


@pytest.mark.parametrize("length", [1, 5, 9, 17])
def test_wan_latents_are_those_of_the_diffusers_pipeline(wan, length):
    video = noise(length, 32, 64, 3)
    codec = load_video_encoder(identify_encoders(str(wan))[0], "cpu", str(wan))
    latents = codec.encode(video.permute(3, 0, 1, 2)[None])
    assert latents.shape == (1, 48, 1 + length // 4, 2, 4)
    torch.testing.assert_close(latents, pipeline_latents(wan, video.numpy()), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(codec.encode(video[:1].permute(3, 0, 1, 2)[None]), latents[:, :, :1])
    assert codec.decode(latents).shape == (1, 3, length, 32, 64)


def test_one_frame_through_the_full_size_vae_takes_under_the_target_of_operations(monkeypatch, tmp_path):
    from diffusers import AutoencoderKLWan
    from torch.utils.flop_counter import FlopCounterMode

    from wamkit.data_prep.encoders.wan import WanCodec

    geometry = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    with torch.device("meta"):
        vae = AutoencoderKLWan(base_dim=160, latents_mean=[0] * 48, latents_std=[1] * 48, **geometry)
    monkeypatch.setattr(AutoencoderKLWan, "from_pretrained", lambda *_, **__: vae)
    with FlopCounterMode(display=False) as counter:
        WanCodec(tmp_path, torch.device("meta")).encode(noise(1, 3, 1, 224, 448))
    assert 0.1e12 < counter.get_total_flops() <= 0.17e12


def test_umt5_reads_the_cleaned_prompt_as_when_padded_and_masked(wan):
    from transformers import AutoTokenizer, UMT5EncoderModel

    encoder = load_text_encoder(inputs_of(identify_encoders(str(wan))[0], PROMPT, 128), "cpu", str(wan))
    texts = [" push  the\nred &amp;amp; \u201cblock\u201d", "push " * 200]
    prompts = [PROMPT.replace("{task}", text) for text in ('push the red & "block"', texts[1])]
    tokenizer = AutoTokenizer.from_pretrained(wan / "tokenizer")
    tokens = tokenizer(prompts, padding="max_length", truncation=True, max_length=128, return_tensors="pt")
    want = UMT5EncoderModel.from_pretrained(wan / "text_encoder")(**tokens).last_hidden_state
    for got, rows, mask in zip(encoder.embed(texts), want, tokens.attention_mask.bool(), strict=True):
        assert (got - rows[mask]).norm() < 0.02 * rows[mask].norm()  # bf16 against float32
    assert encoder.is_cut(texts) == [False, True]


def test_prepare_stores_what_the_wan_encoders_give_and_records_no_path(wan, tmp_path, capsys, monkeypatch):
    settings = [f"prepare.encoders={wan}", "prepare.cameras=wrist", "prepare.stride=30", "prepare.text_len=8"]
    shard_set = run(DATA / "colours_v30", tmp_path, *settings)
    inputs, window = shard_set.manifest.inputs, windows(shard_set)[0]
    assert (inputs.encoders.name, inputs.text_dim) == (WAN, TEXT_DIM)
    assert str(wan) not in (tmp_path / "manifest.json").read_text()
    assert "instructions cut to 8 tokens: 1" in capsys.readouterr().out
    colours = torch.stack([w["state"] for w in windows(run(DATA / "colours_v30", tmp_path / "all"))[:33:4]])
    video = colours.to(torch.uint8)[:, None, None].expand(9, 32, 32, 3).numpy()
    torch.testing.assert_close(window["latents"].float(), pipeline_latents(wan, video)[0], atol=1e-5, rtol=2**-8)
    text = load_text_encoder(inputs, "cpu", str(wan)).embed([window["instruction"]])[0]
    assert torch.equal(shard_set.text(0, 0), text)

    monkeypatch.delattr(worker, "load_video_encoder")
    monkeypatch.delattr(worker, "load_text_encoder")
    assert run(DATA / "colours_v30", tmp_path, *settings).manifest.version == 1


def test_other_or_damaged_weights_are_refused(wan, tmp_path):
    encoders, other = identify_encoders(str(wan))[0], make_wan_encoders(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match=r"vae of .*other .* is not the one that prepared"):
        load_video_encoder(encoders, "cpu", str(other))
    with pytest.raises(UserError, match=r"text_encoder of .*other .* is not the one that prepared"):
        load_text_encoder(inputs_of(encoders), "cpu", str(other))
    (other / "text_encoder/model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        identify_encoders(str(other))
    shutil.rmtree(other / "tokenizer")
    with pytest.raises(UserError, match="no complete tokenizer"):
        fetch_encoders(str(other))


def test_code_that_a_tokenizer_names_is_never_run(wan, tmp_path, monkeypatch):
    from wamkit.data_prep.encoders.wan import Umt5

    folder = shutil.copytree(wan, tmp_path / "wan")
    config = folder / "tokenizer/tokenizer_config.json"
    custom = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | custom))
    (folder / "tokenizer/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    with suppress(Exception):  # transformers either refuses, or takes its own tokenizer.
        Umt5(folder, "{task}", 8, torch.device("cpu"))
    assert not (tmp_path / "ran").exists()
