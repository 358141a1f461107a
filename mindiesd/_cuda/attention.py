"""Chooses between the Hopper kernel and the Triton kernel, for each run of equal samples."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from .._native.loader import native

SWITCH = "MINDIESD_CUDA_KERNEL"
_TILE = 128


def copy_engine_can_read(x: Tensor) -> bool:
    strides = [stride * x.element_size() for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1]
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(0 < step < 2**40 and step % 16 == 0 for step in strides)


def hopper_unavailable(device: torch.device) -> str | None:
    if native.hopper_problem:
        return native.hopper_problem
    capability = torch.cuda.get_device_capability(device)
    return None if capability == (9, 0) else "it needs sm_90, and this GPU is sm_{}{}".format(*capability)


def _hopper_refusal(query: Tensor, key: Tensor, value: Tensor, block_q: int, block_kv: int) -> str | None:
    if reason := hopper_unavailable(query.device):
        return reason
    if query.dtype == torch.float32 or query.shape[3] not in (64, 128):
        return f"it needs float16 or bfloat16 and head size 64 or 128, got {query.dtype} and {query.shape[3]}"
    if block_q % _TILE or block_kv % _TILE:
        return f"it needs block sizes that are multiples of {_TILE}, got {block_q} and {block_kv}"
    if not all(map(copy_engine_can_read, (query, key, value))):
        return "it needs contiguous channels, and addresses and strides that are positive multiples of 16 bytes"
    return None


def hopper_beats_sdpa(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For dense attention without a mask. SDPA keeps short sequences, and training, where its backward is faster."""
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[3] != 128 or requested_kernel() == "triton":
        return False
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    return not trains and min(query.shape[2], key.shape[2]) >= 8192 and not hopper_unavailable(query.device)


def requested_kernel() -> str:
    choice = os.environ.get(SWITCH) or "auto"
    if choice not in ("auto", "hopper", "triton"):
        raise RuntimeError(f"{SWITCH} must be auto, hopper or triton, got {choice!r}")
    return choice


def _attend_run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    counts: Tensor,
    out: Tensor,
    lse: Tensor,
    block_q: int,
    block_kv: int,
    scale: float,
) -> None:
    # Both kernels count a row's tiles in 32 bits.
    if indices.shape[3] * (min(block_kv, max(_TILE, 2 * key.shape[2])) // 16 + 1) >= 2**31:
        raise RuntimeError(f"invalid argument: select_idx is too wide for CUDA, got {indices.shape[3]} entries per row")
    choice = requested_kernel()
    refusal = "switched off" if choice == "triton" else _hopper_refusal(query, key, value, block_q, block_kv)
    if refusal is None:
        attend: Callable[..., None] = torch.ops.mindiesd_internal.attend_run_hopper.default
    elif choice == "hopper":
        raise RuntimeError(f"{SWITCH}=hopper, but that kernel cannot serve this call: {refusal}")
    else:
        from .kernels.attention import attend_run as attend
    attend(query, key, value, indices, counts, out, lse, block_q, block_kv, scale)


_library = torch.library.Library("mindiesd_internal", "IMPL")
# For every device, so that Triton's interpreter can run it on CPU tensors.
_library.impl("attend_run", _attend_run, "CompositeExplicitAutograd")
