"""`sparsify` on every known family, and on models of diffusers and transformers that it does not know."""

import math
from unittest import mock

import diffusers
import pytest
import torch
import transformers

from mindiesd import sparsify

from ..sparse import reference
from .expected import BLOCK, SMALL, assert_close, differ
from .families import CASES, maker

pytestmark = pytest.mark.usefixtures("no_gradients")
SDPA = torch.nn.functional.scaled_dot_product_attention


def calls_of_attention(model, inputs, replacement=SDPA):
    """The output, and the arguments and result of each call."""
    calls = []

    def spy(query, key, value, attn_mask=None, **options):
        calls.append((query, key, value, attn_mask, replacement(query, key, value, attn_mask, **options)))
        return calls[-1][-1]

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", spy):
        return model(**inputs)[0], calls


def is_over_the_grid(case, q, k):
    return q.shape == k.shape and q.shape[2] >= sum(map(math.prod, case.grids))


@pytest.mark.parametrize("name", CASES)
def test_rainfusion_finds_the_text_and_the_grid(name):
    case = CASES[name]

    def rainfusion(q, k, v, mask, **options):
        out = SDPA(q, k, v, mask, **options)
        for sample in range(len(q)) if is_over_the_grid(case, q, k) else ():
            real = torch.ones(q.shape[2], dtype=torch.bool) if mask is None else mask[sample, 0, 0]
            clips, start = [], int(real[: case.start].sum())
            for grid in case.grids:
                clips.append((start, *grid))
                start += math.prod(grid)
            own, scale = [x[sample, :, real][None] for x in (q, k, v)], q.shape[3] ** -0.5
            kept = reference.token_mask(*own[:2], clips, clips, 0.8, scale, BLOCK, case.grids[0][0] > 1)
            out[sample, :, real] = reference.attention(*own, kept, scale, q.dtype)[0]
        return out

    model, inputs = case.build(), case.inputs()
    wanted, _ = calls_of_attention(model, inputs, rainfusion)
    with sparsify(model, 0.8, method="rainfusion", **SMALL):
        assert_close(model(**inputs)[0], wanted)
    assert not torch.allclose(model(**inputs)[0], wanted, atol=2e-5, rtol=2e-5)


def check_sparsities(model, inputs):
    """Returns the calls at sparsity 0.8, and the layers that were sparse."""
    dense = model(**inputs)[0]
    with sparsify(model, 0.0, **SMALL):
        assert_close(model(**inputs)[0], dense)
    with sparsify(model, 0.8, **SMALL) as sparse:
        result, calls = calls_of_attention(model, inputs)
    assert torch.equal(model(**inputs)[0], dense) and not torch.equal(result, dense)
    layers = [layer for layer in sparse.report().layers if layer.sparse_calls]
    assert layers and all(layer.kept < 0.7 and not layer.dense_calls for layer in layers)
    return calls, layers


@pytest.mark.parametrize("name", CASES)
def test_clustered_attention_keeps_the_text_exact(name):
    case = CASES[name]
    calls, layers = check_sparsities(case.build(), case.inputs())
    assert len(layers) == 2
    stop = case.start + sum(map(math.prod, case.grids))
    for q, k, v, mask, out in (call for call in calls if is_over_the_grid(case, *call[:2])):
        exact = SDPA(q, k, v, mask)
        assert differ(out[:, :, case.start : stop], exact[:, :, case.start : stop])
        for text in (slice(case.start), slice(stop, None)):
            assert_close(out[:, :, text], exact[:, :, text])


def test_diffusion_forcing_stays_dense():
    model, inputs = CASES["skyreels"].build(), CASES["skyreels"].inputs()
    model._set_ar_attention(3)
    inputs["hidden_states"] = inputs["hidden_states"].repeat(1, 1, 2, 1, 1)
    dense = model(**inputs).sample
    with pytest.warns(UserWarning, match="a mask that is not key padding"), sparsify(model, **SMALL):
        assert torch.equal(model(**inputs).sample, dense)


def image_and_text():
    return {"timestep": torch.tensor([500]), "encoder_hidden_states": torch.randn(1, 256, 8)}  # as many as the image


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    model = diffusers.UNet2DConditionModel(
        **blocks, block_out_channels=[32], cross_attention_dim=8, attention_head_dim=2
    )
    return model, image_and_text() | {"sample": torch.randn(1, 4, 16, 16)}


def pixart():
    sizes = {"num_layers": 1, "cross_attention_dim": 32, "caption_channels": 8, "sample_size": 32}
    return maker("PixArtTransformer2DModel", **sizes)(), image_and_text() | {"hidden_states": torch.randn(1, 4, 32, 32)}


def auraflow():
    sizes = {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 8, "caption_projection_dim": 32}
    return maker("AuraFlowTransformer2DModel", **sizes)(), image_and_text() | {
        "hidden_states": torch.randn(1, 4, 64, 32)
    }


TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert():
    model = transformers.BertModel(transformers.BertConfig(**TINY, intermediate_size=8, vocab_size=99))
    mask = torch.arange(256) < torch.tensor([[256], [200]])
    return model, {"input_ids": torch.randint(99, (2, 256)), "attention_mask": mask}


def vjepa():
    config = transformers.VJEPA2Config(**TINY, crop_size=32, patch_size=4, pred_num_hidden_layers=0)
    return transformers.VJEPA2Model(config), {
        "pixel_values_videos": torch.randn(1, 8, 3, 32, 32),
        "skip_predictor": True,
    }


@pytest.mark.parametrize(("make", "layers"), [(unet, 2), (pixart, 1), (auraflow, 2), (bert, 1), (vjepa, 1)])
def test_an_unknown_model(make, layers):
    torch.manual_seed(0)
    model, inputs = make()
    assert len(check_sparsities(model.eval(), inputs)[1]) == layers
