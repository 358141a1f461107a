"""The gradient of block-sparse attention on the NPU: CANN's kernel, where it exists and takes the call."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention.tables import Blocking, BlockTables, sample_lengths
from .._native.loader import native
from .composed_backward import composed_backward
from .flash import is_950
from .steps import serve_on_npu

_HEAD_SIZE = _BLOCK = 128
_MOST_ROWS = 2**31 // _HEAD_SIZE - 1  # of an operand in one launch, since CANN counts their elements in 32 bits


@functools.cache
def _cann_has_it() -> bool:
    return bool(native.facts.aclnn_library("aclnnBlockSparseAttentionGrad"))


def _fits(blocking: Blocking) -> bool:
    query, key, block_shape, q_lens, kv_lens = blocking
    if query.dtype == torch.float32 or query.shape[-1] > _HEAD_SIZE or any(size % _BLOCK for size in block_shape):
        return False
    for x, lengths in ((query, q_lens or []), (key, kv_lens or [])):
        # The 950 ignores the lengths of a padded batch.
        if x.numel() == 0 or 0 in lengths or (x.dim() == 4 and any(length != x.shape[2] for length in lengths)):
            return False
    tokens = 0 if query.dim() == 3 else 2
    if torch.are_deterministic_algorithms_enabled() or (is_950() and query.shape[tokens] != key.shape[tokens]):
        return False
    is_small = query.shape[1] * max(query.shape[tokens], key.shape[tokens]) <= _MOST_ROWS
    return is_small and max(block_shape) <= 2**20 and _cann_has_it()


def _launch(operands: Sequence[Tensor], blocking: Blocking, scale: float) -> list[Tensor]:
    """Takes as many samples at once as CANN can. Returns nothing if CANN refuses."""
    query, key, block_shape, q_lens, kv_lens = blocking
    if query.dim() == 3:
        parts = [operands]
    else:
        samples = _MOST_ROWS // (query.shape[1] * max(query.shape[2], key.shape[2]))
        parts, q_lens, kv_lens = list(zip(*(x.split(samples) for x in operands), strict=True)), None, None
    found = [
        torch.ops.mindiesd_internal.attend_backward_cann(
            *part, block_shape, sample_lengths(part[1], q_lens), sample_lengths(part[2], kv_lens), scale
        )
        for part in parts
    ]
    return found[0] if len(found) == 1 else [torch.cat(each) for each in zip(*found, strict=False)]


def _fused(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    value: Tensor,
    out: Tensor,
    lse: Tensor | None,
    tables: BlockTables,
    blocking: Blocking,
    scale: float,
) -> tuple[Tensor, ...]:
    """Returns nothing if the kernel cannot serve the call after all."""
    (query, key, block_shape, q_lens, kv_lens), mask = blocking, tables.mask(blocking)
    if tables.counts is not None:  # a caller's lists may name a block twice, which no mask can
        repeats = tables.counts.clamp(min=0).sum() > mask.sum()
        if torch.get_device_module("npu").is_current_stream_capturing():  # it cannot wait to look
            grad_out = grad_out.masked_fill(repeats, torch.nan)
        elif repeats:
            return ()
    size, kv_heads, layout = query.shape[-1], key.shape[1], "TND" if query.dim() == 3 else "BNSD"
    if lse is None:
        lse = torch.ops.mindiesd.block_sparse_attention(
            query, key, value, mask, block_shape, layout, layout, 1, scale, 0, q_lens, kv_lens, softmax_lse_flag=1
        )[1].squeeze(-1)
    if size < _HEAD_SIZE:  # zero channels change no score
        grad_out, query, key, value, out = (pad(x, (0, _HEAD_SIZE - size)) for x in (grad_out, query, key, value, out))
    group = 1 if is_950() else query.shape[1] // kv_heads
    if group > 1:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    found = _launch((grad_out, query, key, value, out, lse, mask), blocking, scale)
    if found and grad_lse is not None:
        # The kernel has no input for this gradient. With values of zero, it finds the scores' gradient to be
        # weights * -(upstream . result), and the log-sum-exp's is weights * grad_lse.
        upstream = pad(grad_lse.to(out.dtype)[..., None], (0, _HEAD_SIZE - 1))
        operands = upstream, query, key, torch.zeros_like(value), torch.full_like(out, -1), lse, mask
        more = _launch(operands, blocking, scale)
        found[:2] = found[0] + more[0], found[1] + more[1]
    if group > 1:
        found[1:] = (x.unflatten(1, (kv_heads, group)).sum(2) for x in found[1:])
    return tuple(x[..., :size].contiguous() for x in found)


def attend_backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    blocks: Tensor | None,
    counts: Tensor | None,
    block_shape: list[int],
    q_lens: list[int] | None,
    kv_lens: list[int] | None,
    scale: float,
    asked_for_lse: bool,
    has_means: bool = False,
) -> tuple[Tensor, ...]:
    """The forward pass left `lse` NaN unless it was asked for or had means."""
    tables, blocking = BlockTables(blocks, counts), Blocking(query, key, block_shape, q_lens, kv_lens)
    has_lse = asked_for_lse or has_means
    if counts is not None and (has_lse or is_950()):  # the forward pass took a mask, and so counted no block twice
        tables = BlockTables(tables.mask(blocking))
    if _fits(blocking):
        own_grad_lse, own_lse = grad_lse if asked_for_lse else None, lse if has_lse else None
        if found := _fused(grad_out, own_grad_lse, value, out, own_lse, tables, blocking, scale):
            return found
    return composed_backward(grad_out, grad_lse, value, out, lse, tables, blocking, scale, has_means)


serve_on_npu(attend_backward)
