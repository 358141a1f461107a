"""The fused norms on modules whose weights are ready only while they are called."""

import functools

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import prune

from mindiesd import fast_layernorm, layernorm_scale_shift

from .reference import assert_computes, draw

WEIGHT, BIAS = draw(2, 16, dtype=torch.float32)


class Subclass(torch.nn.LayerNorm):
    def forward(self, x):
        return fast_layernorm(self, x)


def patched(width):
    norm = torch.nn.LayerNorm(width)
    norm.forward = functools.partial(fast_layernorm, norm)
    return norm


def offloaded(norm):
    accelerate.cpu_offload(norm, execution_device="cpu")
    return 1


def pruned_and_updated(norm):
    prune.identity(norm, "weight")
    norm.weight = torch.zeros(16)  # stale until the next call
    return 1


def doubled(norm):
    norm.register_forward_hook(lambda module, args, out: 2 * out)
    return 2


def loaded(make):
    norm = make(16).requires_grad_(False)
    norm.load_state_dict({"weight": WEIGHT, "bias": BIAS})
    return norm


@pytest.mark.parametrize("hook", [offloaded, pruned_and_updated, doubled])
@pytest.mark.parametrize("make", [torch.nn.LayerNorm, Subclass, patched])
def test_hooks_run_once(make, hook):
    norm, (x, scale, shift) = loaded(make), draw(3, 2, 3, 16)
    factor = hook(norm)

    def formula(x):
        return factor * F.layer_norm(x, [16], WEIGHT.to(x), BIAS.to(x))

    assert_computes(
        layernorm_scale_shift(norm, x, scale, shift), lambda x, a, b: formula(x) * (1 + a) + b, x, scale, shift
    )
    assert_computes(fast_layernorm(norm, x), formula, x)
    assert_computes(norm(x), formula, x)


@pytest.mark.parametrize("make", [torch.nn.LayerNorm, Subclass])
def test_hooks_run_once_when_compiled(make):
    norm, x = loaded(make), draw(2, 3, 16, dtype=torch.float32)
    doubled(norm)
    torch.compiler.reset()
    call = norm if make is Subclass else functools.partial(fast_layernorm, norm)
    compiled = torch.compile(lambda x: call(x), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), 2 * F.layer_norm(x, [16], WEIGHT, BIAS))
