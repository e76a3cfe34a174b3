"""The model's sizes, its likeness to Wan2.2, and the weights that a run starts from."""

import json

import pytest
import torch
from made_models import make_model, make_spec, random_weights
from safetensors.torch import save_file

from wamkit.checkpoints.formats.wan import PREFIX
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.model import WAN
from wamkit.configs.spec import Encoders, ModelSpec
from wamkit.pipeline.model.experts import Context
from wamkit.pipeline.model.flow import draw_noise
from wamkit.pipeline.model.initial import resize_weight
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table
from wamkit.pipeline.runtime.plan import assumed_inputs
from wamkit.pipeline.training.initial_weights import open_initial_weights

CPU = torch.device("cpu")
WAN_SPEC = make_spec(layers=2, width=64, inputs={"encoders": Encoders(name=WAN)})


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def preset_model(name):
    settings = load_settings(name)
    return WorldActionModel.on_meta(ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings)))


def random_model(spec):
    return load_weights(WorldActionModel.on_meta(spec), random_weights(spec), CPU, torch.float32, "random")


def started(init, spec):
    start = open_initial_weights(str(init), spec, seed=0)
    return {
        name: start.read(name) for name in stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    }, start.summary


@pytest.mark.parametrize("preset", ["libero", "robotwin"])
def test_the_full_model_has_the_papers_size(preset):
    model = preset_model(preset)
    assert (count(model.video), count(model.action)) == (4_999_787_712, 1_020_886_023)


def test_tiny_has_about_two_million_parameters_and_is_wider_than_a_video_token():
    model = preset_model("tiny")
    assert 1.8e6 < count(model) < 2.3e6
    assert model.architecture.width > model.video.head.head.out_features


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 64, "freq_dim": 16, "ffn_dim": 32}
    model = WanTransformer3DModel(in_channels=48, out_channels=48, num_layers=2, **sizes).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.15)  # norms too, which start at 1 and would hide a swap
    folder = tmp_path_factory.mktemp("wan")
    model.save_pretrained(folder / "transformer", max_shard_size="100KB")
    return model, folder


@torch.no_grad()
def test_the_video_expert_equals_diffusers_on_a_single_frame(wan):
    theirs, folder = wan
    ours = load_weights(WorldActionModel.on_meta(WAN_SPEC), started(folder, WAN_SPEC)[0], CPU, torch.float32, "Wan")
    latents, text = torch.randn(2, 48, 1, 6, 10), torch.randn(2, 7, 64)
    context = Context(text.flatten(0, 1), torch.arange(14).view(2, 7))
    timing = ours.video.time_conditioning(torch.zeros(2), latents.shape)
    got, _ = ours.video(latents, timing, ours.video.context_kv(context), predict_from=0)
    want = theirs(latents, torch.zeros(2), text).sample
    assert (got - want).norm() <= 2e-5 * want.norm()


def test_both_of_wans_layouts_give_the_same_start(wan, tmp_path):
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    weights, _ = started(wan[1], WAN_SPEC)
    original = {name.removeprefix(PREFIX): tensor for name, tensor in weights.items() if name.startswith(PREFIX)}
    # diffusers' own converter confirms that these are the original names.
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(dict(original)), wan[0].state_dict())
    save_file(original, tmp_path / "diffusion_pytorch_model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"num_heads": 2}))
    torch.testing.assert_close(started(tmp_path, WAN_SPEC)[0], weights, rtol=0, atol=0)
    name = "blocks.1.ffn.0.weight"
    assert weights[f"mixtures.action.{name}"].equal(resize_weight(original[name], (16, 16)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 1}, "extra: mixtures.video.blocks.1"),
        ({"layers": 3}, "missing: mixtures.video"),
        ({"ffn": 64}, "of another shape"),
        ({"heads": 1, "head_dim": 48}, "has 2 heads"),
        ({"inputs": {}}, "tiny encoders"),
    ],
)
def test_wan_weights_that_do_not_fit_are_refused(wan, changes, message):
    spec = make_spec(**{"layers": 2, "width": 64, "inputs": {"encoders": Encoders(name=WAN)}} | changes)
    with pytest.raises(UserError, match=message):
        open_initial_weights(str(wan[1]), spec, 0)


def test_fine_tuning_for_another_robot_and_paradigm_renews_only_what_must_be(tmp_path):
    base = make_model(tmp_path)
    before, summary = started(base, make_spec())
    assert "reinitialised: nothing" in summary
    after, summary = started(base, make_spec(action_dim=14, paradigm="latent"))
    renewed = {name for name in after if not after[name].equal(before[name])}
    assert renewed == {f"mixtures.action.{a}.{b}" for a in ("action_encoder", "head") for b in ("weight", "bias")}
    assert all(name in summary for name in renewed)
    assert "model.paradigm: simple → latent" in summary
    assert "front 32×32, wrist 32×32 at 20 fps → top 32×32 at 20 fps" in started(base, make_spec(["top"]))[1]
    assert "from its step 3 of 9" in started(tmp_path / "run", make_spec())[1]


def test_fine_tuning_on_the_wrong_base_is_refused(tmp_path):
    base = make_model(tmp_path, make_spec(heads=3))
    with pytest.raises(UserError, match=r"give model\.heads=3 model\.head_dim=32"):
        started(base, make_spec(heads=2, head_dim=48))  # every tensor has the same shape
    with pytest.raises(UserError, match="other encoders"):
        started(base, make_spec(heads=3, inputs={"encoders": Encoders(name=WAN)}))


def test_action_free_samples_train_the_video_expert_only():
    spec = make_spec()
    model, (batch, noise) = random_model(spec), synthetic_batch(spec, 3)
    batch = batch._replace(has_actions=torch.zeros(3, dtype=torch.bool))
    FlowLoss(spec.architecture)(model, batch, noise)["total"].mean().backward()
    assert not any(parameter.grad.any() for parameter in model.action.parameters())
    assert all(parameter.grad.any() for parameter in model.video.parameters())


def test_absent_tiles_and_state_do_not_count():
    spec = make_spec()
    model, (batch, noise) = random_model(spec), synthetic_batch(spec, 2)
    batch.visible[:, :, 2:], batch.conditions.has_state[0] = False, False
    loss, velocities = FlowLoss(spec.architecture), []
    model.register_forward_hook(lambda _, __, out: velocities.append(out))
    before = loss(model, batch, noise)["total"]
    video, action = velocities[0]
    assert loss(lambda *_: (video + 9 * ~batch.visible[:, None, None], action), batch, noise)["total"].equal(before)
    batch.conditions.state.add_(1)
    assert (loss(model, batch, noise)["total"] == before).tolist() == [True, False]


@pytest.mark.parametrize(("settings", "share"), [({}, 0.5), ({"paradigm": "explicit"}, 0), ({"p": 0.9}, 0.9)])
def test_tau_is_mixed_and_shifted_as_the_settings_say(settings, share):
    spec = make_spec(cameras=["one"], action_shift=1, **settings)
    _, noise = synthetic_batch(spec, 4000, tokens=1)
    mixed = noise.tau_video == 1
    assert mixed.float().mean() == pytest.approx(share, abs=0.03)
    assert noise.tau_video[~mixed].median() == pytest.approx(5 / 6, abs=0.03)
    assert noise.tau_action.median() == pytest.approx(0.5, abs=0.03)


def test_a_samples_noise_depends_on_the_seed_and_its_number_alone():
    spec = make_spec()
    (three, _), (one, _) = synthetic_batch(spec, 3), synthetic_batch(spec, 1)
    together = draw_noise(spec.architecture, three, 7, range(10, 13))
    for whole, alone in zip(together.tensors(), draw_noise(spec.architecture, one, 7, [12]).tensors(), strict=True):
        assert whole[2].equal(alone[0])
    assert not draw_noise(spec.architecture, one, 8, [12]).video[0].equal(together.video[2])
