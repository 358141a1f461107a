"""Each spelling that models use, and subgraphs that only look like one."""

import pytest
import torch
import torch.nn.functional as F

from mindiesd.compilation import MindieSDBackend
from mindiesd.testing.record import Draw

from ..helpers import DTYPES
from .checks import check

pytestmark = pytest.mark.usefixtures("graphs")
F32 = torch.float32


def wide(x):
    return x.to(torch.promote_types(x.dtype, F32))


def rms(x, eps=1e-6, axis=-1):
    return x * torch.rsqrt(wide(x).pow(2).mean(axis, keepdim=True) + eps)


def layer_norm(x, *parameters):
    return F.layer_norm(x, x.shape[-1:], *parameters, eps=1e-3)


def pairs(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def interleaved(x, cos, sin):
    even, odd = pairs(x)
    return (wide(x) * cos + wide(torch.stack([-odd, even], -1).flatten(-2)) * sin).to(x.dtype)


def halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return cos * x + sin * torch.cat([-high, low], -1)


def sliced_halves(x, cos, sin):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1) * sin + x * cos


def into_slices(x, cos, sin, sign=1):
    (even, odd), cos, sin, out = pairs(x), cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos if sign > 0 else even * sin - odd * cos
    return out


def half_width_tables(x, cos, sin):
    (low, high), cos, sin = x.unflatten(-1, (2, -1)).unbind(-2), cos[..., :8], sin[..., :8]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).type_as(x)


def sliced_at_each_use(x, cos, sin):
    a, b = pairs(x)
    return torch.stack([a * cos[..., 3:11] - b * sin[..., 3:11], a * sin[..., 3:11] + b * cos[..., 3:11]], -1).flatten(
        3
    )


def as_complex(x, cos, sin, inverse=False):
    table = torch.complex(wide(cos[..., :8]), wide(sin[..., :8]))
    table = table.conj() if inverse else table
    return torch.view_as_real(torch.view_as_complex(wide(x).unflatten(-1, (-1, 2))) * table).flatten(-2).type_as(x)


def joint(x, w, cos, sin, axis=1, key_eps=1e-6):
    """Grouped heads: the keys have two of the queries' four."""
    q, k, v = x.repeat(1, 1, 3, 1)[:, :, :8].split([4, 2, 2], 2)
    q, k = (
        torch.cat([(rms(part, eps) * w).to(x.dtype) for part in y.split([2, 3], 1)], axis)
        for y, eps in ((q, 1e-6), (k, key_eps))
    )
    v = torch.cat([v[:, 3:] * 2, v[:, :3]], axis)
    return [interleaved(q, cos, sin), interleaved(k, cos, sin), v]


def rotary(d):
    return d(2, 5, 3, 16), d(5, 1, 16, dtype=F32), d(5, 1, 16, dtype=F32)


def normed(d):
    return d(2, 5, 24), d(24)


def modulated(d):
    return d(2, 5, 24), d(2, 24), d(2, 1, 24, dtype=F32)


def gated(d):
    return d(2, 5, 24), d(2, 5, 24), d(2, 1, 24, dtype=F32)


def two_streams(d):
    return d(2, 5, 3, 16), d(16), *rotary(d)[1:]


SPELLINGS = {
    "rms_norm": [
        (normed, lambda x, w: F.rms_norm(x, (24,), w, 0.5)),
        (normed, lambda x, w: w * rms(x, 1e-5).to(x.dtype)),
        (normed, lambda x, w: rms(x.clone().view(x.shape), 0.25).to(x.dtype).contiguous() * wide(w)),
        (normed, lambda x, w: (wide(x) / ((wide(x) * wide(x)).mean(2, True) + 1e-3).sqrt()).type_as(x)),
        (normed, lambda x, w: rms(x.transpose(0, 1)).type_as(x) * (1 + w)),
        (normed, lambda x, w: w * x * (1 / (x.square().mean(-1, True) + 1e-3).sqrt())),
        (normed, lambda x, w: (rms(wide(x).view(2, 5, 3, 8)).type_as(x), x.view(2, 5, 3, 8) * 2)),
        (normed, lambda x, w: rms(x.mT).type_as(x)),
    ],
    "adaln": [
        (modulated, lambda x, a, b: layer_norm(x) * (1 + a[:, None]) + b),
        (modulated, lambda x, a, b: (b + (1 + a)[:, None] * layer_norm(wide(x))).type_as(x)),
        (modulated, lambda x, a, b: layer_norm(x, a[0], a[1]) * (x + 1) + x),
        (modulated, lambda x, a, b: (layer_norm(x) * (1 + a)[:, None] + b) * a[:, None]),
        (modulated, lambda x, a, b: torch.addcmul(a[0], layer_norm(x), 1 + a[1])),
    ],
    "rope": [
        *((rotary, f) for f in (interleaved, halves, sliced_halves, into_slices, half_width_tables, as_complex)),
        (rotary, sliced_at_each_use),
        (rotary, lambda x, cos, sin: interleaved(x.transpose(1, 2), cos[:, 0], sin[:, 0]).contiguous()),
        (rotary, lambda x, cos, sin: torch.cat([halves(x[..., :12], cos[..., :12], sin[..., 4:]), x[..., 12:]], -1)),
    ],
    "residual_gate_add": [
        (gated, lambda x, y, gate: (wide(x) + y * gate).type_as(x)),
        (gated, lambda x, y, gate: gate[0, 0] * y + x),
        (gated, lambda x, y, gate: x.mT.contiguous().mT + y * y.flip(0)),
    ],
    "norm_rope_concat": [(two_streams, joint)],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_fused(name, dtype, device):
    """In one graph, because each compilation has a fixed cost."""
    draw, cases = Draw(dtype), SPELLINGS[name]
    arguments = [make(draw) for make, _ in cases]

    dynamic = dtype == torch.float16 and device == "cpu"  # which is slow to trace

    def all_of_them(*each):
        return [function(*given) for (_, function), given in zip(cases, each, strict=True)]

    assert check(all_of_them, arguments, device, dynamic) == {name: len(cases)}


def variance_is_used(x, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6) * w, variance


def norm_is_used(x, a, b):
    y = layer_norm(x)
    return y * (1 + a[:, None]) + b, y


def rotation_is_used(x, cos, sin):
    low, high = x.chunk(2, -1)
    rotated = torch.cat([-high, low], -1)
    return x * cos + rotated * sin, rotated


def mixed_pairings(x, cos, sin):
    even, odd = pairs(x)
    return x * cos + torch.cat([-odd, even], -1) * sin


def wrong_sign(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([high, -low], -1) * sin


def rotates_heads(x, cos, sin):
    low, high = x[:, :, :2].chunk(2, 2)
    return x[:, :, :2] * cos + torch.cat([-high, low], 2) * sin


def quantised_inside(x, w):
    return x * torch.rsqrt(x.pow(2).to(torch.int32).to(x.dtype).mean(-1, keepdim=True) + 1.0)


def query_is_used_early(x, w, cos, sin):
    q, k = (torch.cat([rms(part) for part in y.split([2, 3], 1)], 1) for y in (x, x.flip(0)))
    q = interleaved(q, cos, sin)
    return q, interleaved(k, cos, sin), torch.cat([q[:, 3:], q[:, :3]], 1)


NEAR_MISSES = {
    "rms_norm": [
        (normed, lambda x, w: rms(x, axis=1) * w),
        (normed, lambda x, w: rms(x, axis=(1, 2))),
        (normed, lambda x, w: rms(x, -1e-3)),
        (normed, lambda x, w: rms(x.double()).float()),
        (normed, lambda x, w: rms(x[:, :0])),
        (normed, lambda x, w: x.flip(0) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        (normed, lambda x, w: x[0, :, :5] * torch.rsqrt(x[0, :, :5].pow(2).mean(-1) + 1e-6)),
        (normed, lambda x, w: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.5, alpha=3))),
        (normed, lambda x, w: (x + 1).copy_(2)),
        (normed, variance_is_used),
        (normed, quantised_inside),
    ],
    "adaln": [
        (modulated, lambda x, a, b: F.layer_norm(x, (5, 24)) * (1 + a[:, None]) + b),
        (modulated, lambda x, a, b: layer_norm(x) * (2 + a[:, None]) + b),
        (modulated, lambda x, a, b: layer_norm(x) * (1 + a[:, None]) - b),
        (modulated, lambda x, a, b: layer_norm(x) * (1 + x[..., :1]) + b),
        (modulated, lambda x, a, b: layer_norm(x[:1]) * (1 + a[:, None]) + b),
        (modulated, lambda x, a, b: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 0.1).rsqrt() * (1 + b) + b),
        (modulated, norm_is_used),
    ],
    "rope": [
        *((rotary, f) for f in (rotation_is_used, mixed_pairings, wrong_sign, rotates_heads)),
        (rotary, lambda x, cos, sin: into_slices(x, cos, sin, sign=-1)),
        (rotary, lambda x, cos, sin: halves(x, cos[..., :1], sin[..., :1])),
        (rotary, lambda x, cos, sin: halves(x, cos, sin[0])),
        (rotary, lambda x, cos, sin: halves(x[:, :1], cos, sin)),
    ],
    "residual_gate_add": [
        (gated, lambda x, y, gate: x[:1] + y * gate),
        (gated, lambda x, y, gate: x + y[:1] * gate),
        (gated, lambda x, y, gate: x.long() + y * gate),
        (gated, lambda x, y, gate: (lambda product: (x + product, product))(y * gate)),
    ],
    "norm_rope_concat": [
        (two_streams, lambda *arguments: joint(*arguments, key_eps=0.5)),
        (two_streams, query_is_used_early),
    ],
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_and_stay_correct(name, device):
    draw, cases = Draw(F32), NEAR_MISSES[name]

    def all_of_them(*each):
        return [function(*given) for (_, function), given in zip(cases, each, strict=True)]

    assert name not in check(all_of_them, [make(draw) for make, _ in cases], device)


def test_a_conjugated_table_stays_correct():
    """Whether it is fused depends on when torch resolves the conjugate."""
    assert check(lambda *given: as_complex(*given, inverse=True), rotary(Draw(F32))) in ({}, {"rope": 1})


def test_a_weight_along_another_axis_stays_outside():
    x, w = torch.randn(4, 4), torch.randn(4, 1)
    assert check(lambda x, w: rms(x) * w, (x, w)) == {"rms_norm": 1}


def test_an_input_that_is_written_afterwards(device):
    def update(x, y, gate):
        result = x + y * gate
        y.mul_(2)
        return result, y + 1

    assert check(update, gated(Draw(F32)), device) == {"residual_gate_add": 1}


def test_what_reads_strides_sees_eagers():
    def by_strides(x, w):
        return rms(x.mT).as_strided((4, 7), (3, 1)) * 2

    assert check(by_strides, normed(Draw(F32))) == {"rms_norm": 1}


def test_one_dynamic_graph_serves_other_sizes():
    backend, draw = MindieSDBackend(force=True), Draw(torch.bfloat16)
    for tokens in (5, 9, 40):
        arguments = draw(2, tokens, 3, 16), draw(tokens, 1, 16, dtype=F32), draw(tokens, 1, 16, dtype=F32)
        assert check(into_slices, arguments, dynamic=True, backend=backend) == {"rope": 1}


def test_sizes_that_coincide_in_the_example_stay_dynamic():
    def mix(a, b, c):
        return torch.cat([a, b], 1), a + a * b[0, :1], c[..., :4] * 2

    backend = MindieSDBackend(force=True)
    compiled = torch.compile(mix, backend=backend, fullgraph=True)
    for batch, tokens, width in ((2, 5, 8), (3, 7, 11)):
        a, b, c = torch.randn(batch, 5, 8), torch.randn(batch, tokens, 8), torch.randn(3, width)
        for tensor, axis in ((a, 0), (b, 0), (b, 1), (c, 1)):
            torch._dynamo.mark_dynamic(tensor, axis)
        torch.testing.assert_close(compiled(a, b, c), mix(a, b, c))
    assert (backend.report.graphs, backend.report.applied) == (1, {"residual_gate_add": 1})


def test_a_width_that_turns_odd_is_no_longer_rope():
    backend = MindieSDBackend(force=True)
    for width in (8, 7):
        check(halves, list(torch.randn(3, 3, width).clone()), dynamic=True, backend=backend)
    assert (backend.report.graphs, backend.report.applied["rope"]) == (2, 1)


def test_floats_that_are_no_epsilon_stay_variable():
    backend, x = MindieSDBackend(), torch.randn(3, 8)
    compiled = torch.compile(lambda x, s: x - s * x.mean(-1, True) + (x.mean() + s) ** 2, backend=backend, dynamic=True)
    for s in (0.5, 0.75, 1.5, 3.5):
        torch.testing.assert_close(compiled(x, s), x - s * x.mean(-1, True) + (x.mean() + s) ** 2)
    assert backend.report.graphs <= 2  # torch 2.7 tries the first value as a constant


def test_sizes_that_depend_on_the_data_are_left():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert check(lambda x, keep: rms(x[:, keep]), (torch.randn(2, 5, 8), torch.arange(5) != 1)) == {}


@pytest.mark.npu
@pytest.mark.parametrize("cast", ["npu.npu_dtype_cast", "npu._npu_dtype_cast", "aten._to_copy"])
def test_each_spelling_of_a_cast(cast):
    """torch 2.6, 2.7 to 2.8, and 2.9 on. Had a cast been left, the traced operator would have met the stand-in."""
    namespace, name = cast.split(".")
    operator = getattr(getattr(torch.ops, namespace), name).default

    def to(x, dtype):
        if x.device.type == "cpu":
            return x if x.dtype == torch.float64 else x.to(dtype)
        return operator(x, dtype=dtype)

    def norm_and_rotate(x, cos, sin):
        y = to(x, F32)
        y = to(y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6), x.dtype)
        even, odd = pairs(y)
        return to(to(y, F32) * cos + to(torch.stack([-odd, even], -1).flatten(-2), F32) * sin, x.dtype)

    assert check(norm_and_rotate, rotary(Draw(torch.bfloat16)), "npu") == {"rms_norm": 1, "rope": 1}
