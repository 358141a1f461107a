import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindiesd._attention import reorder
from mindiesd._attention.geometry import Clip, Geometry
from mindiesd.sparse.method import how_many_to_keep
from mindiesd.sparse.rainfusion import windows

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


def test_the_order_is_computed_once_and_is_safe_from_its_callers(device, monkeypatch):
    first = order_of(200, (8, 3, 8, 8), device=torch.device(device))
    expected = first.source.tolist()
    first.source.zero_()
    monkeypatch.delattr(windows._orders, "build")
    assert order_of(200, (8, 3, 8, 8), device=torch.device(device)).source.tolist() == expected


@pytest.mark.parametrize(("blocks", "sparsity", "kept"), [(10, 0.7, 3), (100, 0.7, 30), (256, 0.8, 52), (9, 1.0, 1)])
def test_blocks_to_keep(blocks, sparsity, kept):
    assert how_many_to_keep(blocks, sparsity) == kept


VIEWS = {
    "contiguous": lambda x: x,
    "tokens_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "every_other_channel": lambda x: x[..., ::2],
    "offset": lambda x: x[..., 1:],
    "expanded": lambda x: x[:1, :1].expand(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize("heads", [(), (2, 3)])
def test_the_cpus_copy_and_the_plain_one_move_every_token(view, tokens_first, heads):
    torch.manual_seed(0)
    x = VIEWS[view](torch.randn(2, 3, 2100, 6, dtype=torch.bfloat16 if tokens_first else torch.float32))
    source = torch.rand(*heads, 2100).argsort().int().repeat_interleave(2, -1)[..., ::2]
    for form in (torch.ops.mindiesd_internal.reorder, reorder.reorder):
        out = form(x, source, False, tokens_first)
        assert torch.equal(out, x.gather(2, source.long()[..., None].expand(x.shape)))
        assert torch.equal(form(out, source, True, not tokens_first), x)
        assert (out.transpose(1, 2) if tokens_first else out).is_contiguous()


@pytest.mark.parametrize("source", [[0, 1, 3], [0, -1, 2], [0, 1], [[0, 1, 2]], [0.0, 1.0, 2.0]])
def test_the_cpus_copy_refuses_a_wrong_order(source):
    with pytest.raises(RuntimeError, match="invalid argument: source must"):
        given = torch.tensor(source, dtype=None if isinstance(source[0], float) else torch.int32)
        torch.ops.mindiesd_internal.reorder(torch.ones(1, 1, 3, 4), given, False, False)
