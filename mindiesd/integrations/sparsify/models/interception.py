"""What becomes of the kernel calls within one watched module. torch.compile traces it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._torch import is_exporting, outside_the_compiler, tree_map
from ..call import CROSS, AttentionCall
from ..hosts.intercept import Interceptor, KernelCall
from . import attending, compiled
from .denoiser import context_for
from .thread import thread

UNSEEN = "a kernel that sparsify cannot see"
# A module that attends to as many keys as one of these has tokens is cross-attention, even with as many queries.
_CONTEXTS = ("encoder_hidden_states", "key_value_states", "context", "ctx", "cond", "memory", "text", "kv", "y")


def is_tracing() -> bool:
    return torch.compiler.is_dynamo_compiling() or is_exporting()


class Sequences(NamedTuple):
    """The possible lengths of the sequences among a module's arguments."""

    own: list[int]
    other: list[int]
    unnamed: list[int]  # of those whose names tell nothing, which may also be modulation for each token


def _lengths(x: Any) -> list[int]:
    if not isinstance(x, Tensor) or x.dim() < 2 or x.is_nested:
        return []
    # The batch may come second, or be packed.
    return [x.shape[-2], math.prod(x.shape[1:-1]), x.shape[0], math.prod(x.shape[:-1])]


def sequences_in(arguments: dict[str, Any], projects: bool) -> Sequences:
    """`projects` tells whether the module has weights of its own, so that its arguments are not yet Q, K and V."""
    given: list[Any] = [*arguments.values(), None, None, None]
    first, second, third = given[:3]
    others, unnamed = [arguments.get(name) for name in _CONTEXTS], []
    if len(_lengths(second)) == len(_lengths(third)) > 0 and second.shape[:-1] == third.shape[:-1]:
        others += [second] if second is third or (projects and "key" in arguments) else []
    elif _lengths(first):
        rest = [x for name, x in arguments.items() if "cache" not in name and "past" not in name]
        unnamed = [n for x in rest if _lengths(x) and x.dim() == first.dim() for n in _lengths(x)[:2]]
    return Sequences(_lengths(first), [n for x in others if x is not first for n in _lengths(x)], unnamed)


class LayerInterceptor(Interceptor):
    def __init__(self, watcher: Any, sequences: Sequences, seen: list[bool]) -> None:
        super().__init__()
        self.watcher, self.sequences, self.seen = watcher, sequences, seen

    def given(self, query: Tensor, key: Tensor) -> Interceptor:
        return LayerInterceptor(self.watcher, Sequences([], [] if query is key else [key.shape[0]], []), self.seen)

    def _joined_text(self, keys: int) -> int:
        own, other, _ = self.sequences
        return other[0] if own and other and keys == own[0] + other[0] else 0

    def _exclusion(self, call: AttentionCall) -> str | None:
        if (obstacle := call.obstacle()) is not None:
            return obstacle
        kind, queries, keys = self.watcher.role.kind, call.query.shape[2], call.key.shape[2]
        _, other, unnamed = self.sequences
        others = other if keys == queries else [] if kind == "self" else other + unnamed
        is_other = any(keys == length for length in others) and (call.segments or not self._joined_text(keys))
        if kind == "cross" or is_other or (keys < queries and kind != "self"):
            return CROSS
        return "attention that is not over the image or video" if kind == "text" else None

    def attend(self, kernel: KernelCall) -> Any:
        self.seen.append(True)
        watcher, reading = self.watcher, kernel.host.read(kernel.arguments)
        q, k = reading.call[:2]
        if (reason := self._exclusion(reading.call)) is not None:
            shape, keys = ([0, 0], 0) if q.is_nested or min(q.dim(), k.dim()) < 2 else (list(q.shape), k.shape[-2])
            return self.count_dense(kernel.original(), shape, keys, reason)
        joined_text = self._joined_text(k.shape[2])
        if not is_tracing():
            return outside_the_compiler(_attend)(watcher.module, kernel, reading, joined_text)
        if not is_exporting():
            return compiled.attend(kernel, reading, watcher.encoded_call(), watcher.handle, "", joined_text)
        is_short = isinstance(q.shape[2], int) and q.shape[2] < watcher.denoiser.settings.min_tokens
        if is_short or not (frozen := compiled.freeze(watcher.denoiser.number, watcher.number)):
            return kernel.original()
        return compiled.attend(kernel, reading, watcher.encoded_call(), None, frozen, joined_text)

    def count_dense(self, result: Any, query_shape: list[int], keys: int, reason: str) -> Any:
        if is_exporting():
            return result
        if not torch.compiler.is_dynamo_compiling():
            outside_the_compiler(_count_dense)(self.watcher.module, query_shape, keys, reason)
            return result
        one = compiled.count_dense(self.watcher.handle, self.watcher.encoded_call(), query_shape, keys, reason)
        return tree_map(lambda x: x * one if isinstance(x, Tensor) and x.is_floating_point() else x, result)


def _attend(module: Any, kernel: KernelCall, reading: Any, joined_text: int) -> Any:
    layer, context = thread.call.denoiser.layers[module], context_for(module, thread.call.context)
    return attending.attend(layer, kernel, reading, context, joined_text)


def _count_dense(module: Any, query_shape: list[int], keys: int, reason: str) -> None:
    if thread.call.context.counts:
        thread.call.denoiser.layers[module].tally.count_dense(query_shape, keys, reason)
