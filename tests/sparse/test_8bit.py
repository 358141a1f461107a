"""`precision="fp8"` and `"mix"`, sparse and dense."""

import math

import pytest
import torch

from mindiesd import ParametersInvalid, quant_attention, sparse_attention
from mindiesd._attention.attend import attend
from mindiesd._attention.attend_8bit import attend_8bit
from mindiesd._attention.block_scaling import FP8, Format, rounded
from mindiesd._attention.means import Means
from mindiesd._attention.rotation import hadamard
from mindiesd._attention.tables import BlockTables
from mindiesd.testing.accuracy import judge
from mindiesd.testing.record import Draw
from mindiesd.testing.rounding import nearest_e4m3, quantise
from mindiesd.testing.routes import ROUTES

from ..helpers import has_fp8
from . import reference
from .test_sparse_attention import operands

GRID = {"latent_shape_q": (9, 9, 10), "txt_len": 7, "sparsity": 0.6}
METHODS = {
    "dense": {},
    "rainfusion": {"sparse_type": "rf_v3", "block_size": 256} | GRID,
    "compensated": {"sparse_type": "rf_v2", "block_size": 256, "compensate": True} | GRID,
    "clustered": {"sparse_type": "clustered", "block_size": 256} | GRID,
    "ada_bsa": {"sparse_type": "ada_bsa", "block_size": 256, "cdf_threshold": 0.3},
}
TOKENS = 817
ERRORS = {"fp8": (0.02, 0.06), "mix": (0.004, 0.045)}  # on normal data
each_precision = pytest.mark.parametrize("precision", ERRORS)


def error(found, exact):
    return ((found.cpu().double() - exact.cpu().double()).norm() / exact.cpu().double().norm()).item()


def dense(q, k, v, scale=None, mask=True):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return reference.attention(q, k, v, torch.as_tensor(mask), scale or q.shape[3] ** -0.5, torch.float64)


@pytest.mark.parametrize("size", [1, 2, 7, 96, 128])
def test_the_rotation_is_orthogonal(size):
    torch.testing.assert_close(hadamard(size) @ hadamard(size).T, torch.eye(size))


def test_the_rotation_is_sylvesters():
    pair = torch.tensor([[1.0, 1], [1, -1]])
    torch.testing.assert_close(hadamard(8), pair.kron(pair).kron(pair) / 8**0.5)


@pytest.mark.parametrize("form", [Format(FP8, 16), Format(FP8, 50, 1), Format(torch.int8, 1), Format(torch.int8, 7, 9)])
def test_rounding_follows_its_reference(form, device):
    x = Draw(torch.float32)(2, 2, 50, 130) ** 5  # down to the subnormal codes
    x[0, 0] = 0
    exact = quantise(x, form.tokens, form.channels, 448 if form.dtype == FP8 else 127)[2]
    is_close = torch.isclose(rounded(x.to(device), form).cpu().double(), exact, rtol=1e-6, atol=0)
    assert (~is_close).sum() <= 2 * (device == "cuda")  # which divides by multiplying


def test_every_tie_rounds_to_even():
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    x = torch.cat([codes, (codes[1:] + codes[:-1]) / 2]).view(1, 1, -1, 1)
    assert torch.equal(rounded(x, Format(FP8, 256)), x.to(FP8).float())


@each_precision
@pytest.mark.parametrize("method", METHODS)
def test_rounding_is_the_only_difference(method, precision, device):
    q, k, v = (x[:1, :2].to(device) for x in operands(TOKENS, TOKENS, size=24))
    k = k + 20  # which would take most of the bits if the keys were not centred
    if device == "npu" and precision == "mix":
        with pytest.raises(ParametersInvalid, match="'mix' has no kernel"):
            sparse_attention(q, k, v, precision=precision, **METHODS[method])
        return
    out, unrounded = (sparse_attention(q, k, v, precision=p, **METHODS[method]) for p in (precision, "bf16"))
    least, most = ERRORS[precision]
    assert out.dtype == q.dtype
    assert least < error(out, unrounded) < most


def test_operands_that_fp8_holds_lose_nothing(device):
    (route,) = (route for route in ROUTES if route.name == "quant_attention")
    judge(route, route.samples[0].make(torch.float32), device, route.wrapper).check()


def test_mix_rounds_as_it_says():
    q, k, v = operands(100, 300, torch.float32)
    q8, k8 = quantise(q, 1, most=127)[2], quantise(k - k.mean(2, True), 64, most=127)[2]
    k8, v8 = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k8, quantise(v, 300, 1)[2]))
    weights = (q8 @ k8.mT * q.shape[3] ** -0.5).softmax(3)
    steps = torch.cat([tile.amax(3, True).expand(tile.shape) / 256 for tile in weights.split(64, 3)], 3)
    assert error(quant_attention(q, k, v, "mix"), nearest_e4m3(weights / steps) * steps @ v8) < 5e-4


def test_fp8_rainfusion_chooses_among_key_blocks_of_256(device):
    tokens, clips = 7 + 17 * 64, [(7, 17, 8, 8)]
    q, k, v = (x[:1, :2] for x in operands(tokens, tokens, size=16))
    sides = []
    for x, block in ((q, 128), (k, 256)):
        order, protected = reference.order_and_protected(tokens, clips, block)
        means = torch.stack([part.mean(2) for part in x.double()[:, :, order].split(block, 2)], 2)
        sides.append((means, protected, torch.tensor(order).argsort() // block))
    (q_means, q_protected, row), (k_means, k_protected, column) = sides
    mask = (q_means @ k_means.mT).argsort(descending=True).argsort() < 2
    mask[:, :, q_protected] = mask[:, :, :, k_protected] = True
    settings = {"sparse_type": "rf_v3", "latent_shape_q": (17, 8, 8), "txt_len": 7, "sparsity": 0.6, "inner_precise": 4}
    out = sparse_attention(*(x.to(device) for x in (q, k, v)), precision="fp8", **settings)
    assert error(out, dense(q, k, v, mask=mask[:, :, row][..., column])) < 0.06 < error(out, dense(q, k, v)) / 3


@pytest.mark.parametrize("method", ["clustered", "compensated"])
def test_means_beside_blocks_of_128(method, device):
    """The 950 widens the exact blocks, and must then count none of their keys twice."""
    q, k, v = (x[:1, :2] for x in operands(TOKENS, TOKENS, size=16))
    q, options = q / 8, METHODS[method] | {"block_size": 128}  # small scores, for which the means are nearly exact
    out = sparse_attention(*(x.to(device) for x in (q, k, v)), precision="fp8", **options)
    assert error(out, dense(q, k, v)) < 0.12


def test_the_means_and_their_slope_are_centred_and_rotated_with_the_keys(device):
    draw, mask = Draw(torch.float16), torch.tensor([True, False]).expand(1, 1, 1, 2)
    q, k, v = (x[:1, :1] for x in operands(50, 512, size=16))
    means = Means(draw(1, 1, 16, 16) + 5, draw(1, 1, 16, 16), draw(1, 1, 16).float() + 3, draw(1, 1, 16, 16).float())
    given = (*(x.to(device) for x in (q, k + 5, v)), BlockTables(mask.to(device)))
    settings = {"means": Means(*(x.to(device) for x in means)), "block": 256, "scale": 0.25}
    assert error(attend_8bit(*given, precision="fp8", rotate=True, **settings), attend(*given, **settings)[0]) < 0.05


@pytest.mark.parametrize(
    "settings",
    [{}, {"pre_tokens": 2**31 - 1, "next_tokens": 2**31 - 1, "fp8_fa_mode": "HIGH_PRECISION"}],
    ids=["vllm_omni", "sglang"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_as_servers_call_quant_attention(settings, dtype, device):
    q, k, v = operands(130, 300, dtype, size=64)
    k[..., 5] *= 6
    rotation = torch.linalg.qr(Draw(torch.float32)(64, 64)).Q
    views = (x.to(device).transpose(1, 2) for x in (q, k, v))
    out = quant_attention(*views, precision="fp8", layout="BSND", scale=0.1, q_rot=rotation, k_rot=rotation, **settings)
    assert (out.dtype, out.is_contiguous()) == (dtype, True)
    assert 0.02 < error(out.transpose(1, 2), dense(q, k, v, 0.1)) < 0.08


def test_each_rotation_is_applied_to_its_own_operand():
    q, k, v = operands(20, 30, torch.float32, size=8)
    turn = torch.eye(8).roll(1, 0)
    assert torch.equal(quant_attention(q, k, v, q_rot=turn), quant_attention(q @ turn, k, v))
    assert torch.equal(quant_attention(q, k, v, k_rot=turn), quant_attention(q, k @ turn, v))


@each_precision
def test_a_sample_does_not_depend_on_its_batch(precision):
    q, k, v = operands(200, 300)
    v[0] *= 100
    assert torch.equal(quant_attention(q, k, v, precision)[1:], quant_attention(q[1:], k[1:], v[1:], precision))


@each_precision
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_spoils_only_the_rows_that_it_reaches(precision, bad):
    q, k, v = operands(1024, 1024, torch.float32, size=8)
    q[0, 0, 5, 0] = v[1, 0, 600, 3] = bad
    options = {"sparse_type": "rf_v2", "latent_shape_q": (16, 8, 8), "sparsity": 0.7, "block_size": 256}
    out, unrounded = (sparse_attention(q, k, v, precision=p, **options).isfinite() for p in (precision, "bf16"))
    assert torch.equal(out, unrounded)
    assert 0 < (~out[1, :2, :, 3]).sum() < 2 * 1024


@each_precision
def test_zeros_and_the_ends_of_float16(precision):
    q, k, v = operands(40, 300, size=64)
    assert not sparse_attention(0 * q, 0 * k, 0 * v, precision=precision).any()
    q, k, v = 65504 * q.sign(), 65504 * (k + 1).sign(), 65504 * v.sign()
    out = sparse_attention(q, k, v, precision=precision, scale=1e-11)
    assert error(out, dense(q, k, v, 1e-11)) < 0.05


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_operands(shape):
    q, k = (torch.ones(*shape[:2], tokens, 8) for tokens in shape[2:])
    assert torch.equal(quant_attention(q, k, k), torch.zeros_like(q))


@pytest.mark.parametrize("method", ["dense", "clustered"])
def test_the_gradient_is_that_of_unrounded_attention(method):
    leaves = [x[:1, :2].requires_grad_() for x in operands(TOKENS, TOKENS, torch.float32, size=8)]
    outs = [sparse_attention(*leaves, precision=precision, **METHODS[method]) for precision in ("fp8", "bf16")]
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, leaves[0].detach()) for out in outs))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(quant_attention, tuple(leaves), tuple(leaves))


@pytest.mark.parametrize("method", ["dense", "compensated"])
def test_float32_operands_have_a_gradient_on_every_device(method, device):
    leaves = [x[:1, :1].requires_grad_() for x in operands(TOKENS, TOKENS, torch.float32, size=8)]
    out = sparse_attention(*(x.to(device) for x in leaves), precision="fp8", **METHODS[method]).cpu()
    exact = dense(*leaves) if method == "dense" else sparse_attention(*leaves, **METHODS[method])
    found, expected = (torch.autograd.grad(y, leaves, leaves[0].detach().to(y.dtype)) for y in (out, exact))
    assert max(map(error, found, expected)) < 0.02


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles(dynamic):
    def call(q, k, v, turn):
        settings = {"sparse_type": "rf_v3", "latent_shape_q": (1, 1, q.shape[2]), "protect_first_frame": False}
        sparse = sparse_attention(q, k, v, precision="fp8", sparsity=0.5, **settings)
        return sparse, quant_attention(q, k, v, "mix", q_rot=turn, k_rot=turn)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=dynamic, backend="eager")
    for tokens, stance in ((600, "default"), (900, "fail_on_recompile"))[: 1 + dynamic]:
        arguments = *operands(tokens, tokens, size=8), hadamard(8)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*arguments), call(*arguments), rtol=0, atol=0)


def test_it_says_once_where_it_gains_no_speed(device, monkeypatch, recwarn):
    monkeypatch.setattr("mindiesd._arguments._warned", set())
    for _ in range(2):
        quant_attention(*(x.to(device) for x in operands(4, 4)))
    said = [warning for warning in recwarn if "gains no speed" in str(warning.message)]
    assert len(said) == (0 if device == "npu" and has_fp8(device) else 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"precision": "mxfp8"}, "got 'mxfp8'"),
        ({"precision": "mxfp4"}, "got 'mxfp4'"),
        ({"fp8_fa_mode": "C8V16_TILING512"}, "got 'C8V16_TILING512'"),
        ({"layout": "TND"}, "layout"),
        ({"next_tokens": 0}, "next_tokens must hide no key"),
        ({"pre_tokens": 3}, "pre_tokens must hide no key"),
        ({"q_rot": torch.eye(3)}, r"q_rot must be floating-point of shape \[48, 48\]"),
        ({"k_rot": [[1.0]]}, "k_rot must be a tensor"),
        ({"key": torch.zeros(2, 2, 9, 48)}, "key must be torch.float16"),
        (dict.fromkeys(("query", "key", "value"), torch.zeros(1, 1, 2, 300)), "head size must be between 1 and 256"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ParametersInvalid, match=message):
        quant_attention(**dict(zip(("query", "key", "value"), operands(9, 9), strict=True)) | change)


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="attn_mask"):
        quant_attention(*operands(9, 9), attn_mask=None)
