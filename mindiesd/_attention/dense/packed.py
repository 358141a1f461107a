"""Dense attention within each segment of packed `[tokens, heads, head_size]` tensors."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._arguments import as_ints
from ..._registry import fake_like_first, register_step
from ..._torch import DispatchKey, setting_key_excluded
from ...utils import ParametersInvalid
from .checks import check_scores
from .non_finite import without_leaks
from .sdpa import attend_to_nothing, with_positive_scale

Offsets = Sequence[int] | Tensor

_MOST_OFFSETS = 2**24
_ops = torch.ops.mindiesd_internal
_library = torch.library.Library("mindiesd_internal", "IMPL")


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Offsets, kv_offsets: Offsets, *, causal: bool, scale: float
) -> Tensor:
    """`causal` aligns each segment's last query with its last key. The result is contiguous."""
    if not torch.compiler.is_compiling():
        return _attend(q, k, v, q_offsets, kv_offsets, causal, scale)
    # The offsets are data, so they go into one operator, and one graph serves them all.
    offsets = _as_tensor(q_offsets, "cu_seqlens_q"), _as_tensor(kv_offsets, "cu_seqlens_k")
    return _ops.attend_packed(q, k, v, *offsets, causal, scale)


def _as_tensor(offsets: Offsets, name: str) -> Tensor:
    if isinstance(offsets, Tensor):
        return offsets
    if hasattr(offsets, "ndim"):  # an array, which is traced as a tensor
        return torch.as_tensor(offsets)
    return torch.tensor(as_ints(offsets, name), dtype=torch.int64, device="cpu")


def _lengths(offsets: Offsets, name: str, tokens: int) -> list[int]:
    count = offsets.numel() if isinstance(offsets, Tensor) else operator.length_hint(offsets)
    if count > _MOST_OFFSETS:
        raise ParametersInvalid(f"{name} may have at most {_MOST_OFFSETS} entries, got {count}")
    bounds = as_ints(offsets.tolist() if isinstance(offsets, Tensor) else offsets, name)
    if len(bounds) < 2 or bounds[0] != 0 or bounds[-1] != tokens or sorted(bounds) != bounds:
        raise ParametersInvalid(f"{name} must rise from 0 to the {tokens} packed tokens, got {bounds}")
    return [stop - start for start, stop in itertools.pairwise(bounds)]


def _causal_spans(q_lens: list[int], kv_lens: list[int], device: torch.device) -> Tensor:
    """Made on the device, because a captured graph would copy from host memory that is long gone."""
    spans, first = torch.empty(2, sum(q_lens), dtype=torch.int64, device=device), 0
    for segment, queries, keys in zip(spans.split(q_lens, 1), q_lens, kv_lens, strict=True):
        segment[0].fill_(first)
        first += keys
        segment[1].copy_(torch.arange(first - queries + 1, first + 1, device=device))
    spans[1].clamp_(min=spans[0])
    return spans


def _attend(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Offsets, kv_offsets: Offsets, causal: bool, scale: float
) -> Tensor:
    q_lens, kv_lens = _lengths(q_offsets, "cu_seqlens_q", len(q)), _lengths(kv_offsets, "cu_seqlens_k", len(k))
    if len(q_lens) != len(kv_lens):
        raise ParametersInvalid(
            f"cu_seqlens_k must describe {len(q_lens)} segments as cu_seqlens_q does, got {len(kv_lens)}"
        )
    check_scores([q.shape[1], sum(rows * keys for rows, keys in zip(q_lens, kv_lens, strict=True))])
    if q.numel() == 0 or len(k) == 0:
        return attend_to_nothing(q, k, v)
    q, scale = with_positive_scale(q, scale)

    def attend(*operands: Tensor) -> Tensor:
        return _ops.attend_segments(*operands, q_lens, kv_lens, causal, scale)

    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    out = without_leaks(attend, q, k, v, None, _causal_spans(q_lens, kv_lens, q.device)) if causal else attend(q, k, v)
    return out.transpose(1, 2).squeeze(0).contiguous()


def one_by_one(
    q: Tensor, k: Tensor, v: Tensor, q_lens: list[int], kv_lens: list[int], causal: bool, scale: float
) -> Tensor:
    """The route of `attend_segments` for any device. The tensors are BNSD views with one sample."""
    outputs = []
    for segment in zip(q.split(q_lens, 2), k.split(kv_lens, 2), v.split(kv_lens, 2), strict=True):
        queries, keys = segment[0].shape[2], segment[1].shape[2]
        if queries and keys:
            outputs.append(_ops.attend_densely(*segment, None, keys - queries if causal else None, scale))
        else:
            outputs.append(attend_to_nothing(*segment))
    return torch.cat([x.transpose(1, 2) for x in outputs], 1).transpose(1, 2) if len(outputs) > 1 else outputs[0]


def _recompute_gradients(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    # Autograd is switched off inside an operator.
    with setting_key_excluded(DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = _attend(leaves[0], leaves[1], leaves[2], *settings)
        found = torch.autograd.grad(out, leaves, grad_out)
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in found)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_ops.attend_packed_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None


_library.impl("attend_segments", one_by_one, "CompositeImplicitAutograd")
register_step("attend_packed", _attend, fake_like_first)
register_step("attend_packed_backward", _recompute_gradients, lambda _, *a: tuple(map(fake_like_first, a[:3])))
torch.library.register_autograd("mindiesd_internal::attend_packed", _backward, setup_context=_save, lib=_library)
