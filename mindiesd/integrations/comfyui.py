"""A ComfyUI node. It imports nothing from ComfyUI, and changes only the options of a clone of the model."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import as_share
from ..utils import ParametersInvalid
from .sparsify.call import CROSS, AttentionCall
from .sparsify.hosts.host import unsupported_option
from .sparsify.layer import Context, Peers, SparseLayer
from .sparsify.layout import ANY, Layout
from .sparsify.models.text import image_and_text, patching_of, text_names
from .sparsify.orders import KeptOrders
from .sparsify.policy import Policy, Settings, Step
from .sparsify.report import Report

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_KEY, _OVERRIDE = "mindiesd", "optimized_attention_override"
_MARGIN = 1.0001  # a bound often lies on a step's sigma, but for rounding
_PARAMETERS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_KEYWORDS = ("scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper")
_log = logging.getLogger(__name__)  # ComfyUI shows what reaches the root logger


class _Run:
    """One run of a sampler. ComfyUI does not say which layer attends, so they are told apart by their order."""

    def __init__(self, policy: Policy, sigmas: list[float]) -> None:
        self.policy, self.sigmas, self.peers, self.orders = policy, sigmas, Peers(), KeptOrders()
        self.layers: dict[str, SparseLayer] = {}

    def layer(self, name: str) -> SparseLayer:
        if name not in self.layers:
            self.layers[name] = SparseLayer(name, self.policy, self.peers)
        return self.layers[name]


class _ForwardCall:
    def __init__(self, run: _Run, model: Any, sigma: float, inputs: dict[str, Any], previous: Any) -> None:
        x, text = inputs["x"], inputs["context"]
        step = Step(sum(sigma <= later * _MARGIN for later in run.sigmas[1:]), len(run.sigmas))
        sizes = image_and_text(inputs, text_names(tuple(inputs), has_text=True), patching_of(model)[0], 0)
        given = [each for each in (x, text) if isinstance(each, Tensor)]
        branch = None if torch.is_grad_enabled() else run.orders.branch_for(step, given)
        self.context = Context(step, Layout(ANY, sizes[0], ANY, sizes[1]) if sizes else None, branch)
        self.run, self.previous, self.count = run, previous, 0
        self.text_tokens = text.shape[-2] if isinstance(text, Tensor) else 0

    def attend(self, call: AttentionCall) -> Tensor | None:
        queries, keys = call.query.shape[2], call.key.shape[2]
        if queries != keys or keys == self.text_tokens:
            name, call = "attention to text", call._replace(unsupported=CROSS)
        elif queries < self.run.policy.settings.min_tokens:
            name = "short attention"
        else:
            name, self.count = f"self-attention {self.count}", self.count + 1
            self.run.layer(name).decide(queries, self.context.step)  # so that it has its place, dense or not
        return self.run.layer(name)(call, self.context, lambda: None)


def _sample(policy: Policy, bounds: tuple[float, float], proceed: Any, guider: Any, sigmas: Tensor, *rest: Any) -> Any:
    """Wraps a sampler. The options that it is given are a copy for this run."""
    sampling, schedule = guider.model_patcher.get_model_object("model_sampling"), sigmas[:-1].tolist()
    start, end = (float(sampling.percent_to_sigma(bound)) * _MARGIN for bound in bounds)
    steps = sum(sigma > start for sigma in schedule), sum(sigma <= end for sigma in schedule)
    run = _Run(policy._replace(settings=policy.settings.changed(dense_steps=steps)), schedule)
    rest[0]["model_options"]["transformer_options"][_KEY] = run
    samples = proceed(guider, sigmas, *rest)
    report = Report(tuple(layer.tally.read(name, False) for name, layer in run.layers.items()))
    if any(layer.sparse_calls for layer in report.layers):
        _log.info("mindiesd: sparse attention in this run:\n%s", report)
    else:
        _log.warning("mindiesd: no attention was sparse in this run:\n%s", report)
    return samples


def _forward(
    proceed: Any, x: Tensor, t: Tensor, concat: Any, text: Any, control: Any, options: Any, **rest: Any
) -> Any:
    """Wraps the model. The override is set only now, so it lies over another node's whichever comes first."""
    run = options.get(_KEY)
    if not isinstance(run, _Run):
        return proceed(x, t, concat, text, control, options, **rest)
    inputs, is_first = {"x": x, "context": text, **rest}, not run.layers
    call = _ForwardCall(run, proceed.class_obj.diffusion_model, float(t.max()), inputs, options.get(_OVERRIDE))
    out = proceed(x, t, concat, text, control, options | {_KEY: call, _OVERRIDE: _attend}, **rest)
    if is_first and call.count and (beyond := set(run.policy.settings.dense_layers) - set(range(call.count))):
        raise ParametersInvalid(
            f"dense_layers must count within the model's {call.count} self-attention layers, got {max(beyond)}"
        )
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(kernel: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    forward, mask, (q, k, v) = given["transformer_options"][_KEY], given.get("mask"), (given[x] for x in "qkv")
    if not given.get("skip_reshape"):
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // given["heads"])).transpose(1, 2) for x in (q, k, v))
    if mask is not None and mask.dim() < 4:
        mask = mask[:, None] if mask.dim() == 3 else mask[None, None]
    problem = unsupported_option(given, _PARAMETERS + _KEYWORDS)
    out = forward.attend(AttentionCall(q, k, v, mask, given.get("scale"), unsupported=problem))
    if out is None:
        return kernel(*args, **kwargs) if forward.previous is None else forward.previous(kernel, *args, **kwargs)
    return out if given.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)


def _as_indices(text: str) -> list[int]:
    spans = [
        re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", x) for x in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split()
    ]
    ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else range(0) for x in spans]
    if not all(ranges):
        raise ParametersInvalid(f"dense_layers must list indices and ranges, such as '0, 38-39', got {text!r}")
    return [index for each in ranges for index in each]


class SparseAttention:
    CATEGORY, FUNCTION, RETURN_TYPES = "model_patches", "patch", ("MODEL",)
    DESCRIPTION = "Makes long self-attention block-sparse. Text stays exact. The log tells what each run did."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        share = {"min": 0.0, "max": 1.0, "step": 0.01}
        inputs: dict[str, tuple[str, dict[str, Any], str]] = {
            "model": ("MODEL", {}, "The model. Other nodes that use it still get it as it is."),
            "sparsity": ("FLOAT", share | {"default": 0.8}, "The share of key blocks to drop. More is faster."),
            "start_percent": ("FLOAT", share | {"default": 0.2}, "Steps before this share of the schedule are dense."),
            "end_percent": ("FLOAT", share | {"default": 1.0}, "Steps from this share of the schedule on are dense."),
            "dense_layers": ("STRING", {"default": "0"}, "Self-attention layers that stay dense, such as 0, 38-39."),
            "min_tokens": ("INT", {"default": 2048, "min": 0, "max": 2**24}, "Shorter attention stays dense."),
        }
        return {"required": {name: (kind, more | {"tooltip": tip}) for name, (kind, more, tip) in inputs.items()}}

    def patch(
        self, model: Any, sparsity: float, start_percent: float, end_percent: float, dense_layers: str, min_tokens: int
    ) -> tuple[Any]:
        bounds = as_share(start_percent, "start_percent"), as_share(end_percent, "end_percent")
        if bounds[0] > bounds[1]:
            raise ParametersInvalid(f"start_percent must be at most end_percent, {end_percent}, got {start_percent}")
        settings = Settings().changed(dense_layers=_as_indices(dense_layers), min_tokens=min_tokens)
        sample = functools.partial(_sample, Policy(settings, (as_share(sparsity, "sparsity"),)), bounds)
        sparse = model.clone()
        for kind, wrapper in (("sampler_sample", sample), ("apply_model", _forward)):
            sparse.remove_wrappers_with_key(kind, _KEY)  # a second node replaces the first
            sparse.add_wrapper_with_key(kind, _KEY, wrapper)
        return (sparse,)


NODE_CLASS_MAPPINGS = {"MindieSDSparseAttention": SparseAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"MindieSDSparseAttention": "Sparse Attention (mindiesd)"}
