"""Clustered attention as vllm-omni's RAINFUSION_ATTN. `mindiesd_plugins` registers it."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm_omni.diffusion import forward_context
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.rainfusion_attn import RainFusionAttentionBackend, RainFusionAttentionImpl

from ._servers import UNEQUAL, Request, text_at_either_end
from .sparsify.call import AttentionCall
from .sparsify.layout import ANY, Layout
from .sparsify.policy import UNKNOWN, Policy, Settings, Step


class ClusteredImpl(RainFusionAttentionImpl):
    """The base class reads `block_sparse`, refuses ring and causal attention, and holds the dense back end."""

    _supported_kv_cache_dtypes: ClassVar = {"npu": {"fp8"}}

    def __init__(self, *args: Any, role: str = "self", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, self.is_cross = self.rainfusion, "cross" in role
        steps = config.start_step, config.end_step
        self.settings = Settings().changed(dense_layers=(), dense_steps=steps, precision=config.precision)

    def forward_cuda(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        return self._attend(query, key, value, attn_metadata, self.dense_fallback.forward_cuda)

    def forward_npu(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        return self._attend(query, key, value, attn_metadata, self.dense_fallback.forward_npu)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, given: Any, dense: Callable[..., Tensor]) -> Tensor:
        if not self.rainfusion.enabled or query.dim() != 4:
            return dense(query, key, value, given)
        metadata, settings = given or AttentionMetadata(), self.settings
        state = vars(forward_context.get_forward_context()) if forward_context.is_forward_context_available() else {}
        step = Step(
            *(UNKNOWN if state.get(x) is None else state[x] for x in ("denoise_step_idx", "total_denoise_steps"))
        )
        if dtype := metadata.extra.get("kv_cache_dtype"):
            settings = settings.changed(precision="bf16" if dtype == "float" else dtype)
        policy = Policy(settings, (self.rainfusion.sparsity,), self.layer_idx in self.rainfusion.skip_layers)
        call, video = _read(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), metadata)
        call = call._replace(scale=self.softmax_scale, unsupported=self._obstacle(query, key, step) or call.unsupported)
        out = Request.kept_in(state).attend(self, policy, step, call, video)
        if out is None:
            return dense(query, key, value, given)
        padding = query.shape[1] - out.shape[1]
        return torch.nn.functional.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out

    def _obstacle(self, query: Tensor, key: Tensor, step: Step) -> str | None:
        if self.is_cross or query.shape[1] != key.shape[1]:
            return UNEQUAL
        if any(self.settings.dense_steps) and step.number == UNKNOWN:
            return "start_step or end_step, as this pipeline does not tell its step"
        if self.rainfusion.end_step and step.total == UNKNOWN:
            return "end_step, as this pipeline does not tell its number of steps"
        return None


def _read(q: Tensor, k: Tensor, v: Tensor, metadata: Any) -> tuple[AttentionCall, Layout | list[range]]:
    """Returns the call, without the padding that follows a video, and where the video is."""
    video, mask, extra, tokens = metadata.video_layout, metadata.attn_mask, metadata.extra, q.shape[2]
    call, layout = AttentionCall(q, k, v), text_at_either_end()
    if metadata.full_attn_spans is not None or metadata.query_ranges is not None:
        return call._replace(unsupported="partly causal attention"), layout
    if video is not None and (video.video_spans or video.latent_grid) and (mask is None or mask.dim() == 2):
        spans = sorted((x.start, x.latent_grid) for x in video.video_spans)
        clips = [range(at, at + math.prod(grid)) for at, grid in spans or [(video.prefix_len or 0, video.latent_grid)]]
        is_padded = mask is not None or "cu_seqlens_q" in extra or "valid_kv_length" in extra
        used = extra.get("valid_kv_length") or video.used_len or clips[-1].stop if is_padded else tokens
        return AttentionCall(q[:, :, :used], k[:, :, :used], v[:, :, :used]), clips
    if metadata.joint_query is not None:  # Ulysses has joined the text to the video
        text = metadata.joint_query.shape[1]
        layout = Layout(ANY, tokens - text, 0) if metadata.joint_strategy == "front" else Layout(0, tokens - text, ANY)
    if "cu_seqlens_q" in extra and len(q) == 1:
        call = call._replace(segments=(extra["cu_seqlens_q"][1:], extra["cu_seqlens_k"][1:]))
    elif "cu_seqlens_q" in extra or extra.get("valid_kv_length", tokens) != tokens:
        call = call._replace(unsupported="packing that the model does not describe")
    return call._replace(mask=mask.bool()[:, None, None] if mask is not None and mask.dim() == 2 else mask), layout


class ClusteredBackend(RainFusionAttentionBackend):
    supported_platforms = ("npu", "cuda")

    @classmethod
    def supports_attention_mask(cls, attention_spec: object = None) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[ClusteredImpl]:
        return ClusteredImpl
