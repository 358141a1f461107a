"""The gradient of block-sparse attention on the NPU: CANN's kernel, where it exists and takes the call."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention.tables import Blocking, BlockTables, sample_lengths
from .._native.loader import native
from .._torch import without_autocast
from .composed_backward import composed_backward
from .flash import chip_name

_HEAD_SIZE = _BLOCK = 128
_library = torch.library.Library("mindiesd_internal", "IMPL")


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
    return max(block_shape) <= 2**20 and _cann_has_it()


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
    if not _fits(blocking):
        with without_autocast():
            return composed_backward(grad_out, grad_lse, value, out, lse, tables, blocking, scale, has_means)

    mask, lengths = tables.mask(blocking), (sample_lengths(query, q_lens), sample_lengths(key, kv_lens))
    size, kv_heads, layout = query.shape[-1], key.shape[1], "TND" if query.dim() == 3 else "BNSD"
    if not (asked_for_lse or has_means):
        with without_autocast():
            lse = torch.ops.mindiesd.block_sparse_attention(
                query, key, value, mask, block_shape, layout, layout, 1, scale, 0, *lengths, softmax_lse_flag=1
            )[1].squeeze(-1)
    if size < _HEAD_SIZE:  # zero channels change no score
        grad_out, query, key, value, out = (pad(x, (0, _HEAD_SIZE - size)) for x in (grad_out, query, key, value, out))
    repeats = 1 if chip_name().startswith("Ascend950") else query.shape[1] // kv_heads
    if repeats > 1:
        key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))

    def launch(upstream: Tensor, values: Tensor, result: Tensor) -> list[Tensor]:
        operands = upstream, query, key, values, result, lse, mask
        return list(torch.ops.mindiesd_internal.attend_backward_cann(*operands, block_shape, *lengths, scale))

    found = launch(grad_out, value, out)
    if asked_for_lse:
        # The kernel has no input for this gradient. With values of zero, it finds the scores' gradient to be
        # weights * -(upstream . result), and the log-sum-exp's is weights * grad_lse.
        upstream = pad(grad_lse.to(out.dtype)[..., None], (0, _HEAD_SIZE - 1))
        more = launch(upstream, torch.zeros_like(value), torch.full_like(out, -1))
        found[:2] = found[0] + more[0], found[1] + more[1]
    if repeats > 1:
        with without_autocast():
            found[1:] = (x.unflatten(1, (kv_heads, repeats)).sum(2) for x in found[1:])
    return tuple(x[..., :size].contiguous() for x in found)


_library.impl("attend_backward", attend_backward, "PrivateUse1")
