"""Where the video tokens lie in a sequence."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .tables import count_blocks

MAX_TOKENS = 2**30


@dataclass(frozen=True)  # torch 2.10 cannot compile a NamedTuple's properties for dynamic shapes
class Clip:
    start: int
    frames: int
    height: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.frames * self.height * self.width


@dataclass(frozen=True)
class Geometry:
    """Tokens outside the clips are context, such as text."""

    tokens: int
    block: int
    clips: tuple[Clip, ...]

    @property
    def blocks(self) -> int:
        return count_blocks(self.tokens, self.block)

    @property
    def video_tokens(self) -> int:
        return sum([clip.stop - clip.start for clip in self.clips])

    def context_of(self, positions: Tensor) -> Tensor:
        starts, stops = [0] + [clip.stop for clip in self.clips], [clip.start for clip in self.clips] + [self.tokens]
        return torch.cat([positions[start:stop] for start, stop in zip(starts, stops, strict=True)])


def filler_after(clip: Clip, block: int) -> int:
    """The context tokens that complete the clip's last block, so that the next clip starts on a boundary."""
    return (clip.start - clip.stop) % block
