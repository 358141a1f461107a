"""Sequence parallelism on torch.distributed."""

from ._ulysses import ulysses_attention

__all__ = ["ulysses_attention"]
