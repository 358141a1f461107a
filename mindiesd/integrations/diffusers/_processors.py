"""Attention processors that run diffusers' own, and replace only their call of scaled_dot_product_attention."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...utils import ModelExecError, ParametersInvalid
from ._layout import Layout, attend


@dataclass
class Forward:
    """What the hooks tell a model's processors about the call in progress."""

    options: dict[str, Any]  # for sparse_attention
    running: bool = False
    layout: Layout | None = None  # None in a dense step


class _SparseSdpa(TorchFunctionMode):
    """Replaces the first attention call. Any later one is an IP-Adapter's cross-attention."""

    def __init__(self, layout: Layout, options: dict[str, Any]) -> None:
        super().__init__()
        self.layout, self.options, self.replaced = layout, options, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.unflatten:  # the method calls super(), which torch.compile cannot trace from a mode
            func = torch.unflatten
        if func is not torch.nn.functional.scaled_dot_product_attention or self.replaced:
            return func(*args, **(kwargs or {}))
        self.replaced = True
        return self._attend(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if (attn_mask is not None) != self.layout.accounts_for_mask or dropout_p or is_causal:
            raise ParametersInvalid("RainFusion takes no dropout, and no mask but the one in the model's arguments")
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return attend(q, k, v, self.layout, {**self.options, "scale": scale}).transpose(1, 2)


class SparseProcessor:
    """Mixed into diffusers' processors, so that its loaders and setters go on recognising them."""

    # diffusers' IP-Adapter loader makes new processors of the classes that it finds. They have neither of these.
    forward_state: Forward | None = None
    replaces: tuple[Any, ...] = ()  # in a tuple, or a processor with weights would register it as a submodule
    dense_backend: Any = None

    @property
    def _attention_backend(self) -> Any:
        """Only the native back end calls PyTorch's attention. Dense steps keep the one that the user chose."""
        sparse = self.forward_state is not None and self.forward_state.layout is not None
        return AttentionBackendName.NATIVE if sparse else self.dense_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.dense_backend = backend

    def _run(self, process: Callable[..., Any], *args: Any) -> Any:
        state = self.forward_state
        if state is not None and not state.running:
            raise ModelExecError(
                "RainFusion reads the token grid in a forward pre-hook, which has not run: "
                "call transformer(...), not its forward method or one of its blocks"
            )
        if state is None or state.layout is None:
            return process(self, *args)
        mode = _SparseSdpa(state.layout, state.options)
        with mode:
            result = process(self, *args)
        if not mode.replaced:
            raise ModelExecError("this diffusers' native back end did not call scaled_dot_product_attention")
        return result


# The signatures are spelt out because diffusers drops the keywords that a processor's signature does not name.


class SparseWanProcessor(SparseProcessor, WanAttnProcessor):  # type: ignore[misc]
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Any = None,
    ) -> Any:
        process = WanAttnProcessor.__call__
        return self._run(process, attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)


class SparseHunyuanVideoProcessor(SparseProcessor, HunyuanVideoAttnProcessor2_0):  # type: ignore[misc]
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        process = HunyuanVideoAttnProcessor2_0.__call__
        return self._run(process, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


class SparseFluxProcessor(SparseProcessor, FluxAttnProcessor):  # type: ignore[misc]
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        process = FluxAttnProcessor.__call__
        return self._run(process, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


class SparseFluxIPAdapterProcessor(SparseProcessor, FluxIPAdapterAttnProcessor):  # type: ignore[misc]
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
        ip_hidden_states: list[Tensor] | None = None,
        ip_adapter_masks: Tensor | None = None,
    ) -> Any:
        usual = (attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
        return self._run(FluxIPAdapterAttnProcessor.__call__, *usual, ip_hidden_states, ip_adapter_masks)


_SPARSE_CLASSES = {
    WanAttnProcessor: SparseWanProcessor,
    HunyuanVideoAttnProcessor2_0: SparseHunyuanVideoProcessor,
    FluxAttnProcessor: SparseFluxProcessor,
    FluxIPAdapterAttnProcessor: SparseFluxIPAdapterProcessor,
}
_DENSE_CLASSES = {sparse: dense for dense, sparse in _SPARSE_CLASSES.items()}


def check_processor(processor: Any, layer: int) -> None:
    if type(processor) not in _SPARSE_CLASSES and type(processor) not in _DENSE_CLASSES:
        raise ParametersInvalid(
            f"layer {layer} has the attention processor {type(processor).__name__}, but RainFusion knows only "
            f"{', '.join(known.__name__ for known in _SPARSE_CLASSES)}; dense_layers leaves a layer as it is"
        )
    if processor._parallel_config is not None:
        raise ParametersInvalid(
            "RainFusion does not work with diffusers' context parallelism; "
            "mindiesd.integrations.distributed has sequence parallelism for your own attention layers"
        )


def make_sparse(processor: Any, state: Forward) -> Any:
    """Makes a copy, because layers may share a processor. The copy shares any weights."""
    sparse = copy.copy(processor)
    sparse.__class__ = _SPARSE_CLASSES[type(processor)]
    vars(sparse).pop("_attention_backend", None)
    sparse.dense_backend, sparse.forward_state, sparse.replaces = processor._attention_backend, state, (processor,)
    return sparse


def make_dense(sparse: Any) -> Any:
    """The processor that was replaced, with whatever has been set since, such as an IP-Adapter's scale."""
    processor = sparse.replaces[0] if sparse.replaces else _DENSE_CLASSES[type(sparse)]()
    ours = ("forward_state", "replaces", "dense_backend")
    vars(processor).update({name: value for name, value in vars(sparse).items() if name not in ours})
    processor._attention_backend = sparse.dense_backend
    return processor
