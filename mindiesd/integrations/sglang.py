"""Clustered attention as SGLang's ascend_sparse_attn. `mindiesd_plugins` registers it."""

import math
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.attention.backends.ascend_sparse_attn import (
    AscendSparseAttentionBackend,
    AscendSparseAttentionImpl,
    AscendSparseAttentionMetadataBuilder,
)
from sglang.multimodal_gen.runtime.managers.forward_context import DENOISING_LOOP_STATE, get_forward_context_or_none
from sglang.multimodal_gen.runtime.platforms import current_platform
from torch import Tensor

from .._arguments import as_choice
from ._servers import UNEQUAL, Request, text_at_either_end
from .sparsify.call import AttentionCall
from .sparsify.models.text import count_tokens
from .sparsify.policy import UNKNOWN, Policy, Settings, Step


class ClusteredBuilder(AscendSparseAttentionMetadataBuilder):
    def build(self, *args: Any, raw_latent_shape: Any = None, patch_size: Any = None, **options: Any) -> Any:
        """The base class checks the options. It is told of the one method for which it asks for no grid."""
        as_choice(options.pop("sparse_type", "clustered"), "sparse_type", ("clustered",))
        metadata = super().build(*args, sparse_type="ada_bsa", **options)
        if raw_latent_shape is not None:
            frames, height, width = (1, 1, 1, *(patch_size or ()))[-3:]
            metadata.latent_shape = [1, 1, count_tokens([*map(int, raw_latent_shape)], (frames, height, width))]
        return metadata


class ClusteredImpl(AscendSparseAttentionImpl):
    """The base class keeps the first and last steps dense, and takes packed samples apart."""

    def __init__(self, num_heads: int, head_size: int, causal: bool, softmax_scale: float, **options: Any) -> None:
        options |= {"num_heads": num_heads, "head_size": head_size, "causal": causal, "softmax_scale": softmax_scale}
        self.causal, self.softmax_scale, self.dense = causal, softmax_scale, None
        if current_platform.is_npu():
            super().__init__(**options)
        else:
            self.packed_trailing_padding = options.get("packed_trailing_padding", False)
            self.dense = current_platform.get_attn_backend(None, head_size, torch.bfloat16).get_impl_cls()(**options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any) -> Tensor:
        return super().forward(query, key, value, attn_metadata)

    def _dense_attention(self, query: Tensor, key: Tensor, value: Tensor, metadata: Any) -> Tensor:
        if self.dense is None:
            return super()._dense_attention(query, key, value, metadata)
        as_choice(metadata.dense_kwargs["precision"], "the precision in dense_kwargs", ("bf16",))
        return self.dense.forward(query, key, value, None)

    def _sparse_attention(self, query: Tensor, key: Tensor, value: Tensor, metadata: Any) -> Tensor:
        tokens, video = query.shape[1], math.prod(metadata.latent_shape or [0])
        clips = [range(x["start"], x["start"] + math.prod(x["latent_shape"])) for x in metadata.video_spans or ()]
        if metadata.txt_len:
            clips = [range(metadata.txt_len, metadata.txt_len + video if video else tokens)]
        problem = "causal attention" if self.causal else UNEQUAL if tokens != key.shape[1] else None
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        call = AttentionCall(q, k, v, scale=self.softmax_scale, unsupported=problem)
        settings = Settings().changed(dense_layers=(), block_size=metadata.block_size, precision=metadata.precision)
        step = Step(metadata.current_timestep, metadata.num_steps or UNKNOWN)
        batch = getattr(get_forward_context_or_none(), "forward_batch", None)
        request = Request.kept_in({} if batch is None else batch.extra.setdefault(DENOISING_LOOP_STATE, {}))
        policy = Policy(settings, (metadata.sparsity,))
        out = request.attend(self, policy, step, call, clips or text_at_either_end(video))
        return self._dense_attention(query, key, value, metadata) if out is None else out


class ClusteredBackend(AscendSparseAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[ClusteredImpl]:
        return ClusteredImpl

    @staticmethod
    def get_builder_cls() -> type[ClusteredBuilder]:
        return ClusteredBuilder
