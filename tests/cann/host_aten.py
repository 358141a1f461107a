"""Runs ordinary ATen operators on the stand-in's tensors, whose memory is the host's, with the CPU kernels."""

import functools
import warnings

import torch
import torch_npu

_LEFT_TO_TORCH_NPU = {"set_", "resize_", "resize_as_", "_unsafe_view", "is_set_to", "record_stream"}
_LEFT_TO_TORCH_NPU |= {"_local_scalar_dense", "is_pinned", "_pin_memory", "pin_memory"}
_CPU = torch.device("cpu")


def _each(function, value):
    """ATen nests only lists and tuples, and torch's general tree_map would take most of the time here."""
    if isinstance(value, list | tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value)


def _host_alias(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run_on_host(op, *args, **kwargs):
    originals, devices = {}, []

    def to_host(value):
        if not isinstance(value, torch.Tensor):
            return _CPU if isinstance(value, torch.device) else value
        alias = value
        if not value.is_cpu:
            devices.append(value.device)
            alias = _host_alias(value)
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
        elif device != _CPU:
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
        else:
            return result
        _host_alias(tensor).copy_(result)
        return tensor

    host_args, host_kwargs = _each(to_host, args), {name: _each(to_host, value) for name, value in kwargs.items()}
    device = kwargs.get("device") or devices[0]
    # The result's device too: its memory may have just been a temporary of a launch that is still queued.
    for used in {*devices, device} - {_CPU}:
        _synchronize(used)
    return _each(from_host, op(*host_args, **host_kwargs))


def _synchronize(device):
    if device.index == torch_npu._C._npu_getDevice():
        torch_npu._C._npu_synchronize()  # without the public function's slow switch of devices
    else:
        torch.npu.synchronize(device)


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
