"""Reuses results from one denoising step in the next few. The modules have MindIE-SD's names."""

from .cache import CacheConfig
from .cache_agent import CacheAgent

__all__ = ["CacheAgent", "CacheConfig"]
