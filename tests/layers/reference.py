"""Float64 answers for the Python interface."""

import torch

from mindiesd.testing.accuracy import assert_accurate


def draw(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def assert_computes(result, formula, *inputs):
    """`formula` in float64 is the answer, and in float32, rounded once, the yardstick."""
    exact, plain = (formula(*(x.cpu().to(dtype) for x in inputs)) for dtype in (torch.float64, torch.float32))
    assert result.dtype == inputs[0].dtype
    assert_accurate(result.detach(), exact, plain.to(result.dtype))


def assert_attention(result, q, k, v, keep=None, bias=None, scale=None):
    """Tensors are BSND."""

    def attention(q, k, v):
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqnd,bknd->bnqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
        scores = scores if bias is None else scores + bias.cpu()
        scores = scores if keep is None else scores.masked_fill(~keep.cpu(), -torch.inf)
        weights = scores.softmax(-1).nan_to_num(0)
        rounded = weights.to(result.dtype).to(v.dtype) if v.dtype == torch.float32 else weights
        return torch.einsum("bnqk,bknd->bqnd", rounded, v)

    assert_computes(result, attention, q, k, v)
