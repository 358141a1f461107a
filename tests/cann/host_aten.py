"""Runs ordinary ATen operators on the stand-in's tensors, whose memory is the host's, with the CPU kernels.

It fails any call that the NPU would run on AICPU, and can count what the calls would cost.
"""

import contextlib
import dataclasses
import functools
import warnings

import torch
import torch_npu

from . import Controls, costs

_LEFT_TO_TORCH_NPU = {"set_", "resize_", "resize_as_", "_unsafe_view", "is_set_to", "record_stream"}
_LEFT_TO_TORCH_NPU |= {"is_pinned", "_pin_memory", "pin_memory"}
_CPU, _META = torch.device("cpu"), torch.device("meta")
_SDPA, _AUTOGRAD = torch.ops.aten.scaled_dot_product_attention.default, torch._C.DispatchKey.AutogradPrivateUse1
_ledgers = []


@dataclasses.dataclass
class Ledger:
    only_counts: bool
    launches: list = dataclasses.field(default_factory=list)  # a name and the bytes read and written, in no order
    waits: int = 0

    def count(self, name):
        return sum(name == launched for launched, _ in self.launches)

    @property
    def bytes_moved(self):
        return sum(size for _, size in self.launches)


def _kernel_of(entry_point):
    """Flash attention has other entry points on each chip and for each layout."""
    if not entry_point.startswith("aclnnFlashAttention"):
        return entry_point
    return "flash_attention_grad" if "Grad" in entry_point else "flash_attention"


@contextlib.contextmanager
def counting(only=False):
    """With `only`, nothing is computed and no memory is touched, so the sizes can be a real model's."""
    controls = Controls()
    torch.npu.synchronize()
    controls.take_launches()
    controls.only_count(only)
    _ledgers.append(ledger := Ledger(only))
    try:
        yield ledger
    finally:
        torch.npu.synchronize()
        _ledgers.pop()
        ledger.launches += [(_kernel_of(name), size) for name, size in controls.take_launches()]
        controls.only_count(any(outer.only_counts for outer in _ledgers))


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


def _run(name, op, *args, **kwargs):
    assert not costs.runs_on_aicpu(name, args, kwargs), f"{name} of {costs.tensors_in(args)[0].dtype} runs on AICPU"
    if not _ledgers:
        return _run_on_host(op, False, args, kwargs)
    ledger = _ledgers[-1]
    results = _run_on_host(op, ledger.only_counts, args, kwargs)
    ledger.launches.append((name, costs.bytes_moved(name, args, kwargs, results)))
    ledger.launches += [(f"part of {name}", 0)] * (costs.kernels(name, args) - 1)
    ledger.waits += costs.waits(name, args, kwargs, results)
    return results


def _run_on_host(op, only_shapes, args, kwargs):
    originals, devices = {}, []

    def to_host(value):
        if not isinstance(value, torch.Tensor):
            return (_META if only_shapes else _CPU) if isinstance(value, torch.device) else value
        alias = value
        if not value.is_cpu:
            devices.append(value.device)
            alias = _host_alias(value)
        if only_shapes:
            alias = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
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
        if not only_shapes:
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


def _traced_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """torch_npu's SDPA fixes every size that it traces, which would hide whether our own code does."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if attn_mask is None and any(isinstance(size, torch.SymInt) for size in query.shape):
        return torch._scaled_dot_product_attention_math(*arguments, **options)[0]
    return _SDPA._op_dk(_AUTOGRAD, *arguments, **options)


def _matmul_backward(grad, left, right, wanted):
    """torch_npu has its own, and the CPU none. For factors of at least two axes."""
    return (grad @ right.mT).sum_to_size(left.shape), (left.mT @ grad).sum_to_size(right.shape)


def _format_cast(x, acl_format, *_):
    """Between plain formats nothing is copied. Moving a Conv3d asks for a private one, and gets the plain one here."""
    return x.view_as(x) if acl_format == int(torch_npu.Format.ND) else x.clone()


@functools.cache
def install():
    """The cache keeps the registrations alive."""
    library, own = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            namespace, full_name = qualified.split("::")
            name, _, overload = full_name.partition(".")
            op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
            if namespace != "aten" or op is None or name in _LEFT_TO_TORCH_NPU or "empty" in name:
                continue
            if not op.is_view and torch.Tag.inplace_view not in op.tags:
                kernel = _matmul_backward if name == "matmul_backward" else functools.partial(_run, name, op)
                library.impl(op, kernel, "PrivateUse1", allow_override=True)
        # On the 950, torch_npu's own form of this calls CANN directly.
        library.impl("softmax.int", torch.ops.aten.softmax.int.decompose, _AUTOGRAD.name, allow_override=True)
        own.impl("_npu_format_cast", _format_cast, "PrivateUse1", allow_override=True)
    _SDPA.py_impl(_AUTOGRAD)(_traced_attention)
    return library, own
