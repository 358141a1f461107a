"""diffusers' real transformers at tiny sizes, their inputs, and what RainFusion should make of them."""

import sys
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel, HunyuanVideoTransformer3DModel, WanTransformer3DModel

from ..sparse import reference

BLOCK, TEXT, FRAMES, HEIGHT, WIDTH = 16, 7, 3, 8, 10
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def wan(**changes):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
    return WanTransformer3DModel(**HEADS | sizes | {"rope_max_seq_len": 32} | changes).eval()


def hunyuan(**changes):
    torch.manual_seed(0)
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "pooled_projection_dim": 8, "mlp_ratio": 1.0}
    return HunyuanVideoTransformer3DModel(**HEADS | layers | sizes | {"rope_axes_dim": (4, 6, 6)} | changes).eval()


def flux(**changes):
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return FluxTransformer2DModel(**HEADS | {"num_layers": 1, "num_single_layers": 1} | sizes | changes).eval()


# The inputs are in the order of each forward method's parameters.


def wan_inputs(timestep=900.0, frames=FRAMES):
    torch.manual_seed(1)
    return {
        "hidden_states": torch.randn(2, 4, frames, 2 * HEIGHT, 2 * WIDTH),
        "timestep": torch.full((2,), timestep),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
    }


def hunyuan_inputs(timestep=900.0, lengths=(5, 2)):
    return wan_inputs(timestep) | {
        "encoder_attention_mask": (torch.arange(TEXT) < torch.tensor(lengths)[:, None]).float(),
        "pooled_projections": torch.randn(2, 8),
        "guidance": torch.full((2,), 6000.0),
    }


def image_ids(height, width, image=0):
    return torch.tensor([[image, y, x] for y in range(height) for x in range(width)], dtype=torch.float32)


def flux_inputs(timestep=900.0, ids=None):
    ids = image_ids(16, 10) if ids is None else ids
    torch.manual_seed(1)
    return {
        "hidden_states": torch.randn(2, len(ids), 4),
        "encoder_hidden_states": torch.randn(2, TEXT, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.full((2,), timestep / 1000),
        "img_ids": ids,
        "txt_ids": torch.zeros(TEXT, 3),
    }


VIDEO, IMAGE = [(FRAMES, HEIGHT, WIDTH)], [(1, 16, 10)]
MODELS = {
    "wan": (wan, wan_inputs, VIDEO),
    "hunyuan": (hunyuan, hunyuan_inputs, VIDEO),
    "flux": (flux, flux_inputs, IMAGE),
}


def expected(model, inputs, grids, sparsity=0.8, dense_layers=(), block=BLOCK):
    """Runs a model that RainFusion has not touched, with the reference in place of its self-attention."""
    source = sys.modules[type(model).__module__]
    dense, layers = source.dispatch_attention_fn, iter(range(100))

    def attention(q, k, v, attn_mask=None, **options):
        if q.shape != k.shape or next(layers) in dense_layers:
            return dense(q, k, v, attn_mask, **options)
        out = torch.zeros_like(q)
        for sample in range(len(q)):
            real = torch.ones(q.shape[1], dtype=torch.bool)
            if attn_mask is not None:
                real = attn_mask.flatten(1).expand(len(q), -1)[sample]
            clips, start = [], int(real[:TEXT].sum()) if isinstance(model, FluxTransformer2DModel) else 0
            for frames, height, width in grids:
                clips.append((start, frames, height, width))
                start += frames * height * width
            own = [x[sample, real].transpose(0, 1)[None] for x in (q, k, v)]
            scale = q.shape[3] ** -0.5
            mask = reference.token_mask(*own[:2], clips, clips, sparsity, scale, block, grids[0][0] > 1)
            out[sample, real] = reference.attention(*own, mask, scale, q.dtype)[0].transpose(0, 1)
        return out

    with mock.patch.object(source, "dispatch_attention_fn", attention):
        return model(**inputs).sample


def assert_close(result, wanted):
    torch.testing.assert_close(result, wanted, atol=2e-5, rtol=2e-5)


def differ(first, second):
    return (first - second).abs().max() > 1e-3
