"""Dense attention on the NPU: CANN's flash attention, in the caller's own layout.

torch_npu's SDPA would copy every operand to BNSD, and build all the scores for an additive mask. It serves only what
that kernel does not take.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention.dense.packed import one_by_one
from .._attention.dense.sdpa import MaskedKernel, in_chunks, register_route, through_sdpa, token_axis, trains, with_mask
from .._attention.tables import count_blocks, pieces
from . import flash

_SCORES_PER_STEP = 2**27
_LONG_ROW = 2**14 - 1  # more keys than this are 2^16 bytes in float32


def _padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """One row of the mask serves all queries. CANN has that form only for a bias."""
    k, scale = flash.with_usable_scale(k, scale)
    bias, _ = flash.as_bias(mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf), scale, q.dtype)
    return flash.attend(q, k, v, scale, pse=bias.expand(*q.shape[:2], -1, -1).contiguous()).out


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    # True hides. A row that sees nothing is opened, which spares CANN's slower mode for such rows.
    hidden = ~mask & mask.any(3, keepdim=True)
    return flash.attend(
        q, k, v, scale, atten_mask=hidden if mask.shape[1] == 1 else hidden.expand(len(q), -1, -1, -1)
    ).out


def _biased(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """CANN shares a bias between samples but not between heads, so heads that share one become samples."""
    bias, _ = flash.as_bias(mask, scale, q.dtype)
    if mask.shape[1] != 1:
        return flash.attend(q, k, v, scale, "BNSD", pse=bias).out
    group, outputs = q.shape[1] // k.shape[1], []
    for own_q, own_k, own_v, own_bias in zip(*(x.chunk(len(bias)) for x in (q, k, v, bias)), strict=True):
        operands = own_q.reshape(-1, group, *q.shape[2:]), own_k.flatten(0, 1)[:, None], own_v.flatten(0, 1)[:, None]
        out = flash.attend(*operands, scale, "BNSD", pse=own_bias.expand(-1, group, -1, -1)).out
        outputs.append(out.view(own_q.shape))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _by_rows(
    kernel: MaskedKernel,
    axis: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal_offset: int | None,
    scale: float,
) -> Tensor:
    """Every chunk reads all the keys, so they are made dense once, with their tokens along `axis`.

    A2 and A3 misread a long mask unless its rows are whole 32-byte units. So hidden keys are added to long ones.
    """
    is_long, extra = k.shape[2] > _LONG_ROW, -k.shape[2] % 32
    padding = (0, 0) * (3 - axis) + (0, extra)
    views = (x.transpose(axis, 2) for x in (k, v))
    keys, values = ((pad(x, padding) if is_long else x).contiguous().transpose(axis, 2) for x in views)

    def of_chunk(chunk: Tensor, _k: Tensor, _v: Tensor, rows: Tensor, scale: float) -> Tensor:
        if is_long:
            rows = pad(rows, (0, extra), value=-torch.inf if rows.is_floating_point() else 0)
        return kernel(chunk, keys, values, rows, scale)

    return in_chunks(of_chunk, q, k, v, mask, causal_offset, scale)


def _masked_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    return through_sdpa(q, k, v, mask, None, scale)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal_offset: int | None, scale: float) -> Tensor:
    if not flash.fits(q, k) or (mask is not None and trains(mask)):  # CANN gives a bias no gradient
        if mask is None and not causal_offset:
            return through_sdpa(q, k, v, None, causal_offset, scale)
        return _by_rows(_masked_sdpa, 2, q, k, v, mask, causal_offset, scale)
    if mask is None and causal_offset is None:
        return flash.attend(q, k, v, scale).out
    if mask is None and (causal_offset == 0 or causal_offset == k.shape[2] - q.shape[2] > 0):
        return flash.attend(q, k, v, scale, **flash.causal_options(q.device, bool(causal_offset != 0))).out
    if mask is not None and mask.shape[2] == 1 and causal_offset is None:
        return with_mask(_padded, q, k, v, mask, scale)
    if mask is not None and mask.is_floating_point():
        k, scale = flash.with_usable_scale(k, scale)
        return _by_rows(_biased, 2, q, k, v, mask, causal_offset, scale)
    return _by_rows(_masked, token_axis(q), q, k, v, mask, causal_offset, scale)


def _attend_segments(
    q: Tensor, k: Tensor, v: Tensor, q_lens: list[int], kv_lens: list[int], causal: bool, scale: float
) -> Tensor:
    segments = [(queries, keys) for queries, keys in zip(q_lens, kv_lens, strict=True) if queries or keys]
    has_blind_rows = any(keys < (queries if causal else 1) for queries, keys in segments)
    if has_blind_rows or len(segments) > flash.MOST_SEGMENTS or not flash.fits(q, k):
        return one_by_one(q, k, v, q_lens, kv_lens, causal, scale)
    q_ends, kv_ends = (list(itertools.accumulate(lengths)) for lengths in zip(*segments, strict=True))
    options = flash.causal_options(q.device, True) if causal else {}
    return flash.attend(q, k, v, scale, "TND", actual_seq_qlen=q_ends, actual_seq_kvlen=kv_ends, **options).out


class _LogSumExp(torch.autograd.Function):
    """Gives CANN's log-sum-exp the gradient that it lacks. That costs nothing unless the loss uses it."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, lse: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, lse)
        ctx.scale = scale
        return lse.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, lse = ctx.saved_tensors
        zeros = torch.zeros_like(q)
        found = torch.ops.mindiesd_internal.attend_backward(
            zeros, grad, q, k, torch.zeros_like(k), zeros, lse, None, None, [128, 128], None, None, ctx.scale, True
        )
        return found[0], found[1], None, None


def _composed_with_lse(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    steps = count_blocks(q[..., 0].numel() * k.shape[2], _SCORES_PER_STEP)
    outputs, sums = [], []
    for rows in list(pieces(q.shape[2], steps)) or [slice(0, 0)]:
        scores = q[:, :, rows].float() @ keys.mT * scale
        outputs.append((scores.softmax(3) @ values).to(q.dtype))
        sums.append(scores.logsumexp(3))
    return torch.cat(outputs, 2), torch.cat(sums, 2)


def _attend_with_lse(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0 or not flash.fits(q, k):
        return _composed_with_lse(q, k, v, scale)
    keys, own_scale = (k, scale) if scale > 0 else flash.with_usable_scale(k, scale)
    result = flash.attend(q, keys, v, own_scale, "BNSD")
    lse = result.log_sum_exp().contiguous()
    return result.out, _LogSumExp.apply(q, k, lse, scale) if trains(q, k) else lse


register_route("attend_densely", "PrivateUse1", _attend)
register_route("attend_densely_with_lse", "PrivateUse1", _attend_with_lse)
register_route("attend_segments", "PrivateUse1", _attend_segments)
