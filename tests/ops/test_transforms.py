"""Each of torch.func's transforms gives the right value, or says that it cannot."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import mindiesd
from mindiesd import ops
from mindiesd.testing import RECORDS
from mindiesd.testing.record import Draw, find_operator

from ..helpers import as_tuple

pytestmark = pytest.mark.filterwarnings("ignore:.*batching rule for aten", "ignore::DeprecationWarning")
REFUSALS = ("derivative", "forward AD", "Batching rule not implemented")
STEP = torch.tensor([0.1, -0.2])


def of_two_numbers(call, tensors):
    """A smooth function from two numbers to two, through every input and output of `call`. Its Jacobians are cheap."""
    draw = Draw(torch.float32)
    directions = {name: draw(*x.shape, 2) for name, x in tensors.items()}

    def function(step):
        moved = {name: x.to(step.dtype) + directions[name].to(step.dtype) @ step for name, x in tensors.items()}
        outputs = torch.cat([y.flatten() for y in as_tuple(call(moved))]).to(step.dtype)
        waves = torch.arange(2 * len(outputs), dtype=step.dtype).cos().view(2, -1)
        return (waves @ outputs.sin()) / len(outputs) ** 0.5

    return function


def total(f):
    return lambda step: f(step).sum()


def dual(f, step):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(step, step))).tangent


def backward_through(f, step):
    leaf = step.clone().requires_grad_()
    return torch.autograd.grad(f(leaf).sum(), leaf)[0]


def jacobian(f, step):
    return torch.autograd.functional.jacobian(f, step)


def hessian(f, step):
    return torch.autograd.functional.hessian(total(f), step)


def pair(step):
    return torch.stack([step, -step])


# Each beside the same value from plain autograd.
MUST_WORK = {
    "grad": (lambda f, s: func.grad(total(f))(s), backward_through),
    "vjp": (lambda f, s: func.vjp(f, s)[1](s)[0], lambda f, s: s @ jacobian(f, s)),
    "jacrev": (lambda f, s: func.jacrev(f)(s), jacobian),
    "vmap": (lambda f, s: func.vmap(f)(pair(s)), lambda f, s: torch.stack([f(s), f(-s)])),
    "vmap of grad": (
        lambda f, s: func.vmap(func.grad(total(f)))(pair(s)),
        lambda f, s: torch.stack([backward_through(f, x) for x in pair(s)]),
    ),
    "grad of vmap": (lambda f, s: func.grad(total(func.vmap(f)))(s[None])[0], backward_through),
    "autograd of vmap": (lambda f, s: backward_through(func.vmap(f), s[None])[0], backward_through),
    "autograd of vjp's value": (lambda f, s: backward_through(lambda s: func.vjp(f, s)[0], s), backward_through),
    "functionalize": (lambda f, s: func.functionalize(f)(s), lambda f, s: f(s)),
}
MAY_REFUSE = {
    "jvp": (lambda f, s: func.jvp(f, (s,), (s,))[1], lambda f, s: jacobian(f, s) @ s),
    "jvp of vjp's value": (
        lambda f, s: func.jvp(lambda s: func.vjp(f, s)[0], (s,), (s,))[1],
        lambda f, s: jacobian(f, s) @ s,
    ),
    "jvp of a pullback": (lambda f, s: func.jvp(func.vjp(f, s)[1], (s,), (s,))[1][0], lambda f, s: s @ jacobian(f, s)),
    "jacfwd": (lambda f, s: func.jacfwd(f)(s), jacobian),
    "hessian": (lambda f, s: func.hessian(total(f))(s), hessian),
    "jacrev of grad": (lambda f, s: func.jacrev(func.grad(total(f)))(s), hessian),
    "autograd of grad": (lambda f, s: backward_through(func.grad(total(f)), s), lambda f, s: hessian(f, s).sum(0)),
    "batched backward": (lambda f, s: torch.autograd.functional.jacobian(f, s, vectorize=True), jacobian),
    "dual": (dual, lambda f, s: jacobian(f, s) @ s),
}


def check_transforms(ours, exact, dtype, tolerance):
    """Returns the names of those that were refused."""
    refused = set()
    for name, (transform, plain) in (MUST_WORK | MAY_REFUSE).items():
        try:
            found = transform(ours, STEP)
        except RuntimeError as error:
            if name in MUST_WORK or not any(words in str(error) for words in REFUSALS):
                raise
            refused.add(name)
        else:
            wanted = plain(exact, STEP.to(dtype)).float()
            assert (found - wanted).abs().max() <= tolerance * max(1, wanted.abs().max()), name
    return refused


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_operator(record):
    arguments, operator = record.samples[0].make(torch.float32), find_operator(record.operators[0])
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    ours = of_two_numbers(lambda moved: operator(**arguments | moved), tensors)
    exact = of_two_numbers(lambda moved: record.reference(arguments | moved, torch.float64), tensors)
    refused = check_transforms(ours, exact, torch.float64, 1e-2 if record.name == "la_preprocess" else 1e-3)
    assert refused <= {"dual"} or "attention" in record.name or record.name.startswith("la")


SPARSE = {"sparse_type": "rf_v2", "sparsity": 0.5, "latent_shape_q": (2, 8, 8), "block_size": 32}
ATTENTION = {
    "sparse": lambda q, k, v: mindiesd.sparse_attention(q, k, v, **SPARSE),
    "compensated": lambda q, k, v: mindiesd.sparse_attention(q, k, v, **SPARSE, compensate=True),
    "clustered": lambda *qkv: mindiesd.sparse_attention(*qkv, sparse_type="clustered", sparsity=0.5, block_size=32),
    "dense": lambda q, k, v: mindiesd.attention_forward(q, k, v, head_first=True, is_causal=True),
    "varlen": lambda *qkv: mindiesd.attention_forward_varlen(*(x[0].transpose(0, 1) for x in qkv), *[[0, 9, 128]] * 2),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_function(name):
    """Their plain gradients are tested against float64 elsewhere."""
    tensors = dict(zip("qkv", Draw(torch.float32)(3, 1, 2, 128, 8), strict=True))
    function = of_two_numbers(lambda moved: ATTENTION[name](*moved.values()), tensors)
    check_transforms(function, function, torch.float32, 1e-4)


def test_vmap_over_any_axis_and_over_nothing():
    x, weights = Draw(torch.float32)(3, 4, 8), Draw(torch.float32)(8, 4)
    wanted = torch.stack([ops.rms_norm(x[:, i], weights[:, i]) for i in range(4)])
    torch.testing.assert_close(func.vmap(ops.rms_norm, 1)(x, weights), wanted)
    assert func.vmap(ops.rms_norm, 1)(x[:, :0], weights[:, :0]).shape == (0, 3, 8)


def test_a_transform_still_checks_the_arguments():
    with pytest.raises(mindiesd.ParametersInvalid, match="weight must have shape"):
        func.grad(lambda x: ops.rms_norm(x, torch.ones(1)).sum())(torch.ones(2, 8))


def test_the_nan_of_an_unused_output_reaches_no_gradient():
    x, weight = Draw(torch.float32)(1, 3, 2, 8), torch.ones(8, requires_grad=True)
    weights = {"norm_query_weight": weight, "norm_key_weight": weight}
    ops.norm_rope_concat(x, x * torch.nan, x, **weights, norm_type=4)[0].sum().backward()
    torch.testing.assert_close(weight.grad, torch.nn.functional.rms_norm(x, [8], eps=1e-5).sum((0, 1, 2)))


EMPTY_CALLS = {
    "rope": lambda x: ops.rope(x, x, x, 3),
    "norm_rope_concat": lambda x: ops.norm_rope_concat(x, x, x, norm_type=1, is_training=True)[0],
    "adaln": lambda x: ops.adaln(x, x, x),
    "layernorm": lambda x: ops.layernorm(x, x.shape[-1:])[0],
    "rms_norm": ops.rms_norm,
    "muls_add": lambda x: ops.muls_add(x, x, 2.0),
    "fast_gelu": ops.fast_gelu,
    "product": lambda x: ops.batchmatmulv2(x.flatten(0, 1), x.flatten(0, 1), adj_x2=True),
}


@pytest.mark.parametrize("name", EMPTY_CALLS)
def test_an_empty_call_has_gradients(name):
    for shape in ((0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 2, 0)):
        x, call = torch.ones(shape, dtype=torch.float16), EMPTY_CALLS[name]
        assert backward_through(call, x).shape == func.grad(total(call))(x).shape == shape


def test_an_empty_batch_of_sparse_attention_has_gradients():
    q, call = torch.ones(0, 2, 128, 8), lambda q: ATTENTION["sparse"](q, q, q)
    assert backward_through(call, q).shape == func.grad(total(call))(q).shape == q.shape
