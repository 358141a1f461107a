"""Where a forward call's image or video lies in the sequence that attention receives."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention.geometry import Clip, Geometry, filler_after

Grid = tuple[int, int, int]  # frames, height, width
ANY = -1
_OWN_TOKENS = 512  # that a model may add to its text, such as registers


class Layout(NamedTuple):
    """`tokens` of image or video, with text before and after them. Only the sequence tells how much `ANY` is.

    With `ANY` on both sides nothing tells where the text is, so both ends stay exact.
    """

    before: int
    tokens: int
    after: int
    most_text: int = ANY  # any further tokens are more video, such as earlier frames
    grids: tuple[Grid, ...] = ()  # what the tokens begin with

    def text_in(self, sequence: int) -> tuple[int, int] | None:
        """Returns the tokens at each end that stay exact, or None if the layout is for another sequence."""
        spare = sequence - self.tokens - max(self.before, 0) - max(self.after, 0)
        if spare < 0 or (spare and ANY not in (self.before, self.after)):
            return None
        text = spare if self.most_text == ANY else min(spare, self.most_text + _OWN_TOKENS)
        return text if self.before == ANY else self.before, text if self.after == ANY else self.after

    def text_in_keys(self, queries: int, keys: int) -> tuple[int, int]:
        """Further keys are text that has no queries, unless they are too many for that, as in a KV cache."""
        is_cache = self.most_text != ANY and keys - queries > self.most_text
        return self.text_in(queries if is_cache else keys) or (0, 0)

    def undo_interleaving(self, sequence: int, ranks: int, device: torch.device) -> Tensor | None:
        """Ulysses joins each rank's text and image before it gathers them. These positions give one process's order."""
        text = sequence - self.tokens
        if ranks == 1 or text <= 0 or (self.before == ANY) == (self.after == ANY):
            return None
        parts = (text, self.tokens) if self.before == ANY else (self.tokens, text)
        sizes = [part // ranks + (rank < part % ranks) for rank in range(ranks) for part in parts]
        shards = torch.arange(sequence, device=device).split(sizes)
        return torch.cat(shards[::2] + shards[1::2])


def geometry_of(sequence: int, block: int, start: int, grids: tuple[Grid, ...]) -> Geometry:
    """Other tokens fill each grid but the last up to a block boundary. With too few, the last grids stay exact."""
    starts = itertools.accumulate(map(math.prod, grids), initial=start)
    clips = [Clip(first, *grid) for first, grid in zip(starts, grids, strict=False)]
    while sum(filler_after(clip, block) for clip in clips[:-1]) > sequence - (clips[-1].stop - start):
        clips.pop()
    return Geometry(sequence, block, tuple(clips))
