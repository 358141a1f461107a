"""Runs ordinary ATen operators on the stand-in's tensors, whose memory is the host's, with the CPU kernels."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_LEFT_TO_TORCH_NPU = {"set_", "resize_", "resize_as_", "_unsafe_view", "is_set_to", "record_stream"}
_LEFT_TO_TORCH_NPU |= {"_local_scalar_dense", "is_pinned", "_pin_memory", "pin_memory"}


def _on_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _host_alias(tensor):
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())


def _to_host(value):
    if _on_npu(value):
        return _host_alias(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run_on_host(op, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    device = kwargs.get("device") or next(value.device for value in leaves if _on_npu(value))
    # The result's device too: its memory may have just been a temporary of a launch that is still queued.
    for used in {value.device for value in leaves if _on_npu(value)} | ({device} if device.type == "npu" else set()):
        torch.npu.synchronize(used)
    originals = {}

    def to_host(value):
        alias = _to_host(value)
        if isinstance(value, torch.Tensor):
            originals[id(alias)] = (value, alias)
        return alias

    def from_host(result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in originals:
            tensor = originals[id(result)][0]
            if tensor.shape == result.shape:
                return tensor
            tensor.resize_(result.shape)  # an out= argument that was empty
        elif device.type == "npu":
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
        else:
            return result
        _to_host(tensor).copy_(result)
        return tensor

    return tree_map(from_host, op(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


def _math_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _matmul_backward(grad, left, right, wanted):
    """torch_npu has its own, and the CPU none. For factors of at least two axes."""
    return (grad @ right.mT).sum_to_size(left.shape), (left.mT @ grad).sum_to_size(right.shape)


@functools.cache
def install():
    """The cache keeps the registrations alive."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            namespace, full_name = qualified.split("::")
            name, _, overload = full_name.partition(".")
            op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
            if namespace != "aten" or op is None or name in _LEFT_TO_TORCH_NPU or "empty" in name:
                continue
            if not op.is_view and torch.Tag.inplace_view not in op.tags:
                kernel = _matmul_backward if name == "matmul_backward" else functools.partial(_run_on_host, op)
                library.impl(op, kernel, "PrivateUse1", allow_override=True)
        library.impl("scaled_dot_product_attention", _math_attention, "AutogradPrivateUse1", allow_override=True)
    return library
