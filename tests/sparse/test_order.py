import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindiesd.ops import windows
from mindiesd.ops.geometry import Clip, Geometry
from mindiesd.sparse.request import how_many_to_keep

from . import reference

CPU = torch.device("cpu")


def order_of(tokens, *clips, block=128, protect_first_frame=True, device=CPU):
    return windows.window_order(
        Geometry(tokens, block, tuple(Clip(*clip) for clip in clips)), protect_first_frame, device
    )


def test_known_orders():
    whole = order_of(128, (0, 1, 8, 16)).source.tolist()
    assert whole[:10] == [*range(8), 16, 17]
    assert whole[64:68] == [8, 9, 10, 11]
    ragged = order_of(180, (0, 2, 9, 10)).source.tolist()
    assert ragged[:100] == [*range(98), 100, 101]
    assert ragged[154:168] == [*range(170, 180), 98, 99, 108, 109]


def test_known_protected_blocks_of_two_clips():
    protected = order_of(1100, (50, 3, 9, 16), (600, 4, 8, 10)).protected
    assert protected.nonzero().flatten().tolist() == [0, 1, 3, 4, 6, 7, 8]


def test_text_that_straddles_a_boundary_protects_both_blocks():
    assert order_of(77 + 21 * 30 * 52, (77, 21, 30, 52)).protected[-3:].tolist() == [False, True, True]


@given(
    grids=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=3),
    gap=st.integers(0, 40),
    block=st.sampled_from([1, 16, 128]),
    protect=st.booleans(),
)
def test_any_geometry(device, grids, gap, block, protect):
    clips, tokens = [], 0
    for frames, height, width in grids:
        clips.append((tokens + gap, frames, height, width))
        tokens += gap + frames * height * width
    tokens += block * (len(grids) - 1)
    order = order_of(tokens, *clips, block=block, protect_first_frame=protect, device=torch.device(device))
    source, protected = reference.order_and_protected(tokens, clips, block, protect)
    assert order.source.tolist() == source
    assert order.protected.cpu().nonzero().flatten().tolist() == protected
    assert order.source.cpu()[order.destination.cpu()].tolist() == list(range(tokens))


def test_the_order_is_computed_once_and_is_safe_from_its_callers(device, monkeypatch):
    first = order_of(200, (8, 3, 8, 8), device=torch.device(device))
    expected = first.source.tolist()
    first.source.zero_()
    monkeypatch.delattr(windows, "_compute")
    assert order_of(200, (8, 3, 8, 8), device=torch.device(device)).source.tolist() == expected


@pytest.mark.parametrize(("blocks", "sparsity", "kept"), [(10, 0.7, 3), (100, 0.7, 30), (256, 0.8, 52), (9, 1.0, 1)])
def test_blocks_to_keep(blocks, sparsity, kept):
    assert how_many_to_keep(blocks, sparsity) == kept
