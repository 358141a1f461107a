"""What the back ends for vllm-omni and SGLang share. A server shows them its layers' calls, but never its model."""

import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils import ParametersInvalid
from ..utils.log import rank0_logger
from .sparsify.call import AttentionCall
from .sparsify.layer import Context, Peers, SparseLayer
from .sparsify.layout import ANY, Layout
from .sparsify.orders import KeptOrders
from .sparsify.policy import Policy, Step

UNEQUAL = "cross-attention, or a KV cache"
_log_once = functools.cache(rank0_logger.info)


class _EitherEnd(Layout):
    def text_in(self, sequence: int) -> tuple[int, int]:
        """A video that is longer than the sequence has been miscounted, and tells nothing."""
        text = min(sequence - self.tokens if self.tokens <= sequence else sequence, self.most_text)
        return text, text


def text_at_either_end(video: int = 0) -> Layout:
    """Serves where the server does not say where the text is. It may say how many tokens the video has."""
    most = os.environ.get("MINDIESD_TEXT_TOKENS") or "2048"
    if not most.isdecimal():
        raise ParametersInvalid(f"MINDIESD_TEXT_TOKENS must be a number of tokens, got {most!r}")
    return _EitherEnd(ANY, video, ANY, int(most))


class Request:
    """The layers and kept orders of one request. They live in something that the server drops when it is over."""

    def __init__(self) -> None:
        self.layers: dict[Hashable, SparseLayer] = {}
        self.ran: set[Hashable] = set()  # in this forward call
        self.peers, self.orders, self.context = Peers(), KeptOrders(), Context()

    @staticmethod
    def kept_in(store: dict[str, Any]) -> "Request":
        return store.setdefault("_mindiesd", Request())

    def attend(
        self, owner: Hashable, policy: Policy, step: Step, call: AttentionCall, video: Layout | Sequence[range]
    ) -> Tensor | None:
        """Returns a BSND result, or None if the call is to be dense. All tokens outside `video` stay exact."""
        if owner in self.ran or not self.ran or step != self.context.step:
            # The first layer's values stand for the latents, which only the model is given.
            self.ran, self.context = set(), Context(step, branch=self.orders.branch_for(step, [call.value]))
        self.ran.add(owner)
        if (owner, policy) not in self.layers:
            self.layers[owner, policy] = SparseLayer(type(owner).__name__, policy, self.peers)
        layer = self.layers[owner, policy]
        call, self.context.layout, source = (call, video, None) if isinstance(video, Layout) else _join(call, video)
        out = layer(call, self.context, lambda: None)
        if out is None:
            for reason in layer.tally.reasons:
                _log_once(f"Some attention stays dense because of {reason}.")
            return None
        _log_once(f"Clustered attention runs at a sparsity of {policy.sparsities[0]}.")
        out = out.transpose(1, 2)
        return out.contiguous() if source is None else out.new_empty(out.shape).index_copy_(1, source, out)


def _join(call: AttentionCall, clips: Sequence[range]) -> tuple[AttentionCall, Layout, Tensor | None]:
    """Whatever lies between the clips, such as audio, is moved behind the last. Also returns each token's source."""
    tokens, start, video = call.query.shape[2], clips[0].start, sum(map(len, clips))
    layout = Layout(start, video, tokens - start - video)
    if clips[-1].stop > tokens:
        raise ParametersInvalid(f"the video must end within the {tokens} tokens of attention, got {clips[-1].stop}")
    if clips[-1].stop == start + video:
        return call, layout, None
    gaps = map(range, [x.stop for x in clips], [*(x.start for x in clips[1:]), tokens])
    source = torch.cat([torch.arange(x.start, x.stop, device=call.query.device) for x in (range(start), *clips, *gaps)])
    q, k, v = (x.index_select(2, source) for x in call[:3])
    return call._replace(query=q, key=k, value=v), layout, source
