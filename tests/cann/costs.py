"""What an ATen operator would cost on the NPU: where it runs, whether the host waits, and the bytes that it moves.

The rules follow the source of CANN 8.5 and 9.0.
"""

import torch

from . import is_950

_ALWAYS_WAIT = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique", "_unique2"}
_ON_CHIP_BYTES = 192 * 1024
_COPIES = {"copy_", "clone", "_to_copy"}
_OVERWRITE = {"copy_", "fill_", "zero_"}
_PRODUCTS = {"mm", "bmm", "matmul", "addmm", "baddbmm", "linear"}
_GATHERS = {"index_select", "gather", "index", "embedding"}


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def runs_on_aicpu(name, args, kwargs):
    """AICPU is the chip's few ordinary cores, which are far slower than its vector cores."""
    name, tensors = name.rstrip("_"), tensors_in(args)
    dtype = tensors[0].dtype if tensors else None
    if name == "index":
        return len({index.shape for index in tensors[1:]}) > 1
    if name in ("sort", "argsort"):
        return not dtype.is_floating_point
    if is_950():
        return False
    if name in ("__rshift", "__irshift", "bitwise_right_shift"):
        return True
    if name == "scatter":
        return dtype in (torch.bool, torch.int64)
    rounds = name == "floor_divide" or (name == "div" and kwargs.get("rounding_mode") == "floor")
    return dtype == torch.int64 and (rounds or name == "masked_fill")


def waits(name, args, kwargs, results):
    if name in ("copy_", "_to_copy"):
        devices = {x.is_cpu for x in tensors_in([args, results])}
        is_blocking = not (kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,)))
        return len(devices) == 2 and (is_blocking or tensors_in(results)[0].is_cpu)
    if name in ("index", "index_put_"):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _ALWAYS_WAIT or (name == "repeat_interleave" and len(tensors_in(args)) > 1)


def kernels(name, args):
    """CANN composes a few operators of several."""
    return 3 if name.rstrip("_") == "baddbmm" or (name == "topk" and args[1] == 1) else 1


def _bytes(x):
    return x.numel() * x.element_size()


def _copied(x, name):
    """CANN first makes a dense copy of a strided tensor, and copies a strided result back."""
    is_dense = x.is_contiguous() or name in _COPIES or (name in _PRODUCTS and x.dim() > 1 and x.mT.is_contiguous())
    return 0 if is_dense else 2 * _bytes(x)


def bytes_moved(name, args, kwargs, results):
    """Each operand counts once, as if a kernel never read anything twice."""
    inputs = tensors_in([args, [value for key, value in kwargs.items() if key != "out"]])
    results = tensors_in(results)
    read = inputs[1:] if name in _OVERWRITE else inputs
    total = sum(_bytes(x) + _copied(x, name) for x in read) + sum(map(_bytes, results))
    if name.endswith("_") or "out" in kwargs:
        total += sum(_copied(x, name) for x in results)
    if name in _GATHERS:
        total += _bytes(results[0]) - _bytes(inputs[0])
    if name in ("sum", "mean", "linalg_vector_norm") and results[0].dtype != inputs[0].dtype:
        total += 2 * inputs[0].numel() * results[0].element_size()  # the whole input is cast first
    if name.rstrip("_") == "baddbmm":
        total += 2 * _bytes(results[0])  # the product is stored, and then added
    if name.rstrip("_") == "scatter" and not is_950():
        row = args[0].shape[args[1]] * args[0].element_size()
        total += row // _ON_CHIP_BYTES * _bytes(args[2])  # all the indices are read for each piece of a long row
    return total
