"""Reads MindIE-SD's descriptions of a sequence: `txt_len` with a latent shape, or `video_spans`."""

from collections.abc import Mapping

from .._arguments import as_int, as_ints
from .._attention.geometry import MAX_TOKENS, Clip, Geometry
from ..utils import ParametersInvalid


def _clip(start: int, shape: object, name: str) -> Clip:
    sizes = as_ints(shape, name, minimum=1)
    if len(sizes) != 3:
        raise ParametersInvalid(f"{name} must be (frames, height, width), got {shape!r}")
    return Clip(start, sizes[0], sizes[1], sizes[2])


def _clips_from_grid(tokens: int, txt_len: int, shape: object, name: str) -> tuple[Clip, ...]:
    clip = _clip(txt_len, shape, name)
    if clip.stop != tokens:
        raise ParametersInvalid(
            f"txt_len {txt_len} and {name} {shape!r} describe {clip.stop} tokens, but the sequence has {tokens}"
        )
    return (clip,)


def _clips_after_text(tokens: int, txt_len: int, shape: object, name: str) -> tuple[Clip, ...]:
    if shape is not None:
        return _clips_from_grid(tokens, txt_len, shape, name)
    if txt_len > tokens:
        raise ParametersInvalid(f"txt_len must be at most the sequence's {tokens} tokens, got {txt_len}")
    return (Clip(txt_len, 1, 1, tokens - txt_len),)


def _clips_from_spans(tokens: int, spans: object) -> tuple[Clip, ...]:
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
    return tuple(clips)


def describe_sequences(
    q_tokens: int,
    k_tokens: int,
    *,
    block_size: object,
    txt_len: object,
    latent_shape_q: object,
    latent_shape_k: object,
    video_spans: object,
    needs_grid: bool,
) -> tuple[Geometry, Geometry]:
    """Of the queries and of the keys."""
    block, text = as_int(block_size, "block_size", minimum=1), as_int(txt_len, "txt_len")
    if block > MAX_TOKENS:  # no sequence is longer, and positions then fit 32 bits
        block = MAX_TOKENS
    if video_spans is None and not needs_grid:
        q_clips = _clips_after_text(q_tokens, text, latent_shape_q, "latent_shape_q")
        k_clips = _clips_after_text(k_tokens, text, latent_shape_k, "latent_shape_k")
    elif video_spans is None:
        k_shape = latent_shape_q if latent_shape_k is None else latent_shape_k
        q_clips = _clips_from_grid(q_tokens, text, latent_shape_q, "latent_shape_q")
        k_clips = _clips_from_grid(k_tokens, text, k_shape, "latent_shape_k")
    elif text or latent_shape_q is not None or latent_shape_k is not None:
        raise ParametersInvalid("video_spans excludes txt_len, latent_shape_q and latent_shape_k")
    elif q_tokens != k_tokens:
        raise ParametersInvalid(f"video_spans needs k to have q's {q_tokens} tokens, got {k_tokens}")
    else:
        q_clips = k_clips = _clips_from_spans(q_tokens, video_spans)
    return Geometry(q_tokens, block, q_clips), Geometry(k_tokens, block, k_clips)
