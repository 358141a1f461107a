"""What RainFusion should make of a model's output."""

import sys
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel

from mindiesd import sparsify

from ..models import TEXT
from ..sparse import reference

BLOCK = 16
SMALL = {"block_size": BLOCK, "min_tokens": 0, "dense_layers": ()}  # what makes a tiny model sparse throughout


def rainfusion(model, sparsity=0.8, **settings):
    return sparsify(model, sparsity, **SMALL | {"method": "rainfusion"} | settings)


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
