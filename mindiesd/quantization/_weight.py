"""The quantised weight: a floating-point matrix to all code, which is stored as 8-bit codes and their scales."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._attention.tables import count_blocks, pieces
from .._linear import int8, mxfp8, tiled_scales
from .._torch import make_wrapper_subclass, schema_of, tree_map, without_subclass_functions
from ..utils import ParametersInvalid

aten = torch.ops.aten
_ELEMENTS = 2**20  # that are rounded at once
_DITHER = 0.754877666, 0.569840291  # the R2 sequence, which spreads evenly along both axes
_View = tuple[tuple[int, ...], tuple[int, ...], int]  # sizes, strides and offset within the matrix


class _Product(torch.autograd.Function):
    """The input's gradient passes straight through its rounding, so that adapters around the layer can be trained."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, algorithm: str) -> Tensor:
        return WEIGHTS[algorithm].format.product(x, codes, scale, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.algorithm = inputs[4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = WEIGHTS[ctx.algorithm].format.dequantize(*ctx.saved_tensors)
        return grad @ weight.to(grad.dtype), None, None, grad.sum(0) if ctx.needs_input_grad[3] else None, None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, QuantizedWeight) or weight.viewed is not None:
        return nn.functional.linear(input, weight, bias)
    (outputs, inputs), x = weight.shape, input
    if not x.is_floating_point():
        raise ParametersInvalid(f"the input of a quantised layer must be floating-point, got {x.dtype}")
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise ParametersInvalid(f"the input must end in {inputs} features, got shape {list(x.shape)}")
    if x.device != weight.device:
        raise ParametersInvalid(f"the input must be on the layer's device, {weight.device}, got {x.device}")
    if bias is not None and bias.shape != (outputs,):
        return _linear(x, weight) + bias
    if weight.smoothing is not None:
        x = x * weight.smoothing
    rows = x.to(weight.dtype).reshape(math.prod(x.shape[:-1]), inputs)
    y = _Product.apply(rows, weight.codes, weight.scale, bias, weight.algorithm).view(*x.shape[:-1], outputs)
    if weight.requires_grad and torch.is_grad_enabled():  # adds zeros, through which the weight gets its gradient
        y = y + nn.functional.linear(input.detach().to(weight.dtype), weight - weight.detach()).to(y.dtype)
    return y


class QuantizedWeight(Tensor):
    """`linear` multiplies in 8 bits. Any other operation reads the values, and what it writes is rounded again.

    A view shares the codes of its matrix, so it can be written to as well. torchao's base class would tie us to one
    version of torch, and makes diffusers refuse to offload to disk, and peft to merge an adapter.
    """

    algorithm: ClassVar[str]
    format: ClassVar[Any]  # the module that defines the codes and the scales, and multiplies
    codes: Tensor
    scale: Tensor
    smoothing: Tensor | None  # float32 `[K]`: the input's channels are multiplied by it before they are rounded
    viewed: _View | None

    def __new__(cls, data: Tensor, requires_grad: bool = False, **_: object) -> Any:
        """Takes the arguments of `nn.Parameter`, because accelerate rebuilds a parameter by calling its class."""
        return nn.Parameter(data if isinstance(data, QuantizedWeight) else cls.rounded(data), requires_grad)

    @classmethod
    def of(
        cls, codes: Tensor, scale: Tensor, smoothing: Tensor | None, dtype: torch.dtype, viewed: _View | None = None
    ) -> "QuantizedWeight":
        shape, strides, offset = viewed or (codes.shape, None, None)
        weight = make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=codes.device)
        weight.codes, weight.scale, weight.smoothing, weight.viewed = codes, scale, smoothing, viewed
        return weight

    @classmethod
    def rounded(
        cls, values: Tensor, smoothing: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> "QuantizedWeight":
        if values.dim() != 2 or not values.is_floating_point():
            raise ParametersInvalid(f"a weight must be a float matrix, got {values.dtype} {list(values.shape)}")
        strips = pieces(len(values), 1 if values.is_meta else count_blocks(values.numel(), _ELEMENTS))
        rows = (values.detach()[strip].contiguous() for strip in strips)
        parts = [cls.format.quantize(x if smoothing is None else x / smoothing) for x in rows]
        codes, scale = map(torch.cat, zip(*parts, strict=True))
        return cls.of(codes, scale, smoothing, dtype or values.dtype)

    def dequantize(self) -> Tensor:
        """The values, as a plain tensor."""
        return self._within(self._matrix())

    def _matrix(self) -> Tensor:
        values = self.format.dequantize(self.codes, self.scale)
        return (values if self.smoothing is None else values * self.smoothing).to(self.dtype).contiguous()

    def _within(self, matrix: Tensor) -> Tensor:
        return matrix if self.viewed is None else matrix.as_strided(*self.viewed)

    def _write(self, matrix: Tensor) -> None:
        """A row whose values are unchanged keeps its codes, which are more exact than the values in 16 bits."""
        new, changed = self.rounded(matrix, self.smoothing), (matrix != self._matrix()).any(1, keepdim=True)
        # Rounding to the nearest code would undo a small change, such as most adapters make.
        is_small = ((new.codes == self.codes).float().mean(1, keepdim=True) > 0.25) & (self.scale != 0).any(1, True)
        self.codes.copy_(new._dithered(matrix).where(is_small, new.codes).where(changed, self.codes))
        self.scale.copy_(new.scale.where(changed, self.scale))
        tiled_scales.forget(self.scale)

    def _dithered(self, values: Tensor) -> Tensor:
        """Moves some codes to their other neighbour, so that they are right on average. No chance is involved."""
        nearest = self.format.dequantize(self.codes, self.scale)
        error = (values if self.smoothing is None else values / self.smoothing) - nearest
        rows, columns = (torch.arange(size, device=self.device) for size in self.shape)
        thresholds, codes = (rows[:, None] * _DITHER[0] % 1 + columns * _DITHER[1] % 1) % 1, self.codes
        for neighbours in (self.codes - 1, self.codes + 1):
            other = self.format.dequantize(neighbours, self.scale)
            has_not_wrapped = other * nearest.sign() >= 0
            codes = neighbours.where(has_not_wrapped & (error / (other - nearest) > thresholds), codes)
        return codes

    def _mapped(self, function: Any, dtype: torch.dtype | None = None) -> "QuantizedWeight":
        smoothing = None if self.smoothing is None else function(self.smoothing)
        return self.of(function(self.codes), function(self.scale), smoothing, dtype or self.dtype, self.viewed)

    def _inner(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale", *["smoothing"] * (self.smoothing is not None)], (self.dtype, self.viewed)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], context: Any, *_: object) -> "QuantizedWeight":
        return cls.of(inner["codes"], inner["scale"], inner.get("smoothing"), *context)

    def _stable_hash_for_caching(self) -> str:
        """What the compiler's cache must tell apart."""
        layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in (self, *self._inner())]
        return repr((self.algorithm, self.viewed, self.requires_grad, layouts))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            return (_linear if func is nn.functional.linear else func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        is_first = args and isinstance(args[0], QuantizedWeight)
        result = args[0]._without_values(func, *args[1:], **kwargs) if is_first else NotImplemented
        return _on_values(func, args, kwargs) if result is NotImplemented else result

    def _without_values(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Views, copies and moves, which take the codes as they are."""
        if func is aten.is_pinned.default:
            return self.codes.is_pinned()
        if func is aten.record_stream.default:
            for x in self._inner():
                x.record_stream(*args)
            return None
        if (result := func.decompose(self, *args, **kwargs)) is not NotImplemented:  # as in inference mode
            return result
        if func.is_view and func is not aten.view.dtype:
            matrix = torch.empty(self.codes.shape, device="meta")
            with torch.inference_mode(self.is_inference()):
                return tree_map(self._view_like, func(self._within(matrix), *args, **kwargs))
        if torch.Tag.inplace_view in func.tags and func is not aten.detach_.default:
            raise ParametersInvalid(f"{func} cannot change a quantised weight's layout; assign a new weight instead")
        if func is aten.copy_.default and args[0].dtype == torch.int8:  # a state_dict's codes know their weight
            if not hasattr(args[0], "weight"):
                raise ParametersInvalid("int8 codes mean nothing without their scales; use load_state_dict")
            return self.copy_(args[0].weight)
        dtype = kwargs.pop("dtype", None) or self.dtype
        if self.viewed is not None or not dtype.is_floating_point:
            return NotImplemented
        if func in (aten.clone.default, aten._to_copy.default, aten._pin_memory.default):
            return self._mapped(lambda x: func(x, *args, **kwargs), dtype)
        if func is aten.empty_like.default:  # scales of zero mark it as empty; the smoothing serves the next write
            like = torch.ones_like if self.is_meta else aten._to_copy
            smoothing = None if self.smoothing is None else like(self.smoothing, **kwargs)
            return self.of(func(self.codes, **kwargs), torch.zeros_like(self.scale, **kwargs), smoothing, dtype)
        if func is aten.copy_.default and self._is_laid_out_like(args[0]):
            for mine, theirs in zip(self._inner(), args[0]._inner(), strict=True):
                mine.copy_(theirs, *args[1:], **kwargs)
            tiled_scales.forget(self.scale)
            return self
        return NotImplemented

    def _view_like(self, x: Tensor) -> "QuantizedWeight":
        is_whole = x.shape == self.codes.shape and x.is_contiguous()
        viewed = None if is_whole else (tuple(x.shape), x.stride(), int(x.storage_offset()))
        return self.of(self.codes, self.scale, self.smoothing, self.dtype, viewed)

    def _is_laid_out_like(self, other: Any) -> bool:
        is_same_kind = type(other) is type(self) and other.viewed is None
        return is_same_kind and [x.shape for x in other._inner()] == [x.shape for x in self._inner()]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        if type(value) is not type(self) or value.viewed is not None:
            values = value.dequantize() if isinstance(value, QuantizedWeight) else value.detach()
            has_values = self.viewed is None and not self.is_meta and self.scale.any()
            if has_values and (values.shape, values.device) == (self.shape, self.device) and values.is_floating_point():
                value = self._mapped(torch.clone, values.dtype).copy_(values)  # so that a small change is kept
            else:
                smoothing = self.smoothing if values.shape[-1:] == self.shape[-1:] else None
                value = self.rounded(values, None if smoothing is None else smoothing.to(values.device))
        super(QuantizedWeight, type(self)).data.__set__(self, value)  # type: ignore[attr-defined]
        self.codes, self.scale, self.smoothing, self.viewed = value.codes, value.scale, value.smoothing, None

    # The rest reads a tensor's memory without the dispatcher.

    def storage(self) -> Any:
        if isinstance(self, nn.Parameter):
            raise ParametersInvalid("a quantised parameter has no storage of its values; save the model's state_dict")
        return self.codes.untyped_storage()

    def data_ptr(self) -> int:
        """safetensors reads `weight.data` through this, so that alias keeps its values.

        The parameter gives an address that cannot be read, and by which accelerate can still tell weights apart.
        """
        if type(self.codes) is not Tensor:  # it is being compiled
            return 0
        if isinstance(self, nn.Parameter):
            return -self.codes.data_ptr()
        self._kept_values = self.dequantize()
        return self._kept_values.data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # it is a copy, so a change would be lost
        return array

    def share_memory_(self) -> "QuantizedWeight":
        tiled_scales.shared(self.scale)
        return self._mapped(Tensor.share_memory_)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = self._mapped(torch.clone)
        return nn.Parameter(clone, self.requires_grad) if isinstance(self, nn.Parameter) else clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter):
            return nn.Parameter, (self.detach(), self.requires_grad)
        return self._unpickled, (self.codes, tiled_scales.shared(self.scale), self.smoothing, self.dtype, self.viewed)

    @classmethod
    def _unpickled(cls, codes: Tensor, scale: Tensor, *rest: Any) -> "QuantizedWeight":
        return cls.of(codes, tiled_scales.shared(scale), *rest)  # between processes, both ends have the same memory

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.dequantize()})"


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Nothing is written back unless the operation succeeds."""
    matrices: dict[int, Tensor] = {}

    def values(x: Any) -> Any:
        if not isinstance(x, QuantizedWeight):
            return x
        if id(x.codes) not in matrices:  # views of one weight share their values
            matrices[id(x.codes)] = x._matrix()
        return x._within(matrices[id(x.codes)])

    def write(x: Any) -> None:
        if isinstance(x, QuantizedWeight):
            x._write(matrices[id(x.codes)])

    result = func(*tree_map(values, args), **tree_map(values, kwargs))
    if func.namespace == "c10d":  # a collective writes later, and its schema does not say to what
        (result[-1] if isinstance(result, tuple) else result).wait()
        tree_map(write, args)
    for index, argument in enumerate(schema_of(func).arguments):
        if argument.alias_info and argument.alias_info.is_write:
            tree_map(write, args[index] if index < len(args) else kwargs.get(argument.name))
    return result  # torch itself returns the argument of an operation in place


class Int8Weight(QuantizedWeight):
    algorithm = "W8A8_DYNAMIC"
    format: ClassVar[Any] = int8


class Mxfp8Weight(QuantizedWeight):
    algorithm = "W8A8_MXFP8"
    format: ClassVar[Any] = mxfp8


WEIGHTS: dict[str, type[QuantizedWeight]] = {kind.algorithm: kind for kind in (Int8Weight, Mxfp8Weight)}
