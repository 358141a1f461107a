"""flash_attn and SageAttention need a GPU. These have their signatures, and note their calls in `CALLS`."""

import itertools
import sys
from types import SimpleNamespace

import torch

CALLS = []


def exact(q, k, v, scale):
    """Takes BSND, and computes in float64."""
    k, v = (x.double().repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * (scale or q.shape[3] ** -0.5)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v).to(q.dtype).contiguous()


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False,
):  # fmt: skip
    CALLS.append(softmax_scale)
    return exact(q, k, v, softmax_scale)


def flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False):
    return flash_attn_func(*qkv.unbind(2), dropout_p, softmax_scale, causal)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    block_table=None,
):  # fmt: skip
    CALLS.append(softmax_scale)
    spans = zip(*(itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True)
    return torch.cat([exact(q[None, a:b], k[None, c:d], v[None, c:d], softmax_scale)[0] for (a, b), (c, d) in spans])


def third(q, k, v, softmax_scale=None, causal=False, qv=None, num_splits=1, pack_gqa=None, return_attn_probs=False):
    CALLS.append(softmax_scale)
    return exact(q, k, v, softmax_scale)


def early_third(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), num_splits=1):
    CALLS.extend([softmax_scale] * (q.shape[1] > 1))
    return exact(q, k, v, softmax_scale), q.new_zeros(q.shape[:3]).mT


def with_a_closure(calls):
    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
        calls.append(sm_scale)
        axis = 2 if tensor_layout == "HND" else 1
        return exact(*(x.transpose(axis, 1) for x in (q, k, v)), sm_scale).transpose(axis, 1)

    return sageattn


sageattn = with_a_closure(CALLS)
MODULES = {
    "flash_attn": sys.modules[__name__],
    "flash_attn_interface": SimpleNamespace(flash_attn_func=third),
    "flash_attn_3.flash_attn_interface": SimpleNamespace(flash_attn_func=early_third),
    "sageattention": sys.modules[__name__],
}
