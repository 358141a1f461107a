"""Where the video tokens lie in a sequence, and which tokens and blocks RainFusion moves and protects."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._arguments import as_int, as_ints
from ..utils import ParametersInvalid


class Clip(NamedTuple):
    start: int
    frames: int
    height: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.frames * self.height * self.width


class Geometry(NamedTuple):
    """Tokens outside the clips are context, such as text."""

    tokens: int
    block: int
    protect_first_frame: bool
    clips: tuple[Clip, ...]

    @property
    def blocks(self) -> int:
        return count_blocks(self.tokens, self.block)

    def encode(self) -> list[int]:
        """As plain integers, which can cross an operator's schema."""
        return [self.tokens, self.block, int(self.protect_first_frame), *(n for clip in self.clips for n in clip)]

    @staticmethod
    def decode(numbers: Sequence[int]) -> "Geometry":
        clips = tuple(Clip(*numbers[i : i + 4]) for i in range(3, len(numbers), 4))
        return Geometry(numbers[0], numbers[1], bool(numbers[2]), clips)


def count_blocks(tokens: int, block: int) -> int:
    return (tokens + block - 1) // block


def filler_after(clip: Clip, block: int) -> int:
    """The context tokens that complete the clip's last block, so that the next clip starts on a boundary."""
    return (clip.start - clip.stop) % block


def _clip(start: int, shape: object, name: str) -> Clip:
    sizes = as_ints(shape, name, minimum=1)
    if len(sizes) != 3:
        raise ParametersInvalid(f"{name} must be (frames, height, width), got {shape!r}")
    return Clip(start, sizes[0], sizes[1], sizes[2])


def clips_from_grid(tokens: int, txt_len: int, shape: object, name: str) -> tuple[Clip, ...]:
    clip = _clip(txt_len, shape, name)
    if clip.stop != tokens:
        raise ParametersInvalid(
            f"txt_len {txt_len} and {name} {shape!r} describe {clip.stop} tokens, but the sequence has {tokens}"
        )
    return (clip,)


def clips_from_spans(tokens: int, block: int, spans: object) -> tuple[Clip, ...]:
    if not isinstance(spans, (list, tuple)) or not spans:
        raise ParametersInvalid(f"video_spans must be a non-empty list, got {spans!r}")
    clips: list[Clip] = []
    for index, span in enumerate(spans):
        name = f"video_spans[{index}]"
        if not isinstance(span, Mapping) or "start" not in span or "latent_shape" not in span:
            raise ParametersInvalid(f"{name} must be a dict with 'start' and 'latent_shape', got {span!r}")
        clip = _clip(as_int(span["start"], f"{name}['start']"), span["latent_shape"], f"{name}['latent_shape']")
        earliest = clips[-1].stop if clips else 0
        if clip.start < earliest or clip.stop > tokens:
            raise ParametersInvalid(
                f"{name} must lie between tokens {earliest} and {tokens}, after the spans before it, "
                f"got {clip.start} to {clip.stop}"
            )
        clips.append(clip)
    context = tokens - sum(clip.stop - clip.start for clip in clips)
    needed = sum(filler_after(clip, block) for clip in clips[:-1])
    if context < needed:
        raise ParametersInvalid(
            f"video_spans must leave {needed} other tokens to pad each span to a block boundary, but leave {context}"
        )
    return tuple(clips)
