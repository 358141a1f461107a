"""Fusions in random programs whose operands are often one value: repeated, aliased or copied."""

import random

import pytest
import torch
import torch.nn.functional as F

from mindiesd.compilation import MindieSDBackend
from mindiesd.testing.record import Draw

from .test_patterns import as_complex, halves, interleaved, into_slices, layer_norm, rms

pytestmark = pytest.mark.usefixtures("graphs")
PROGRAMS = 12
ALIASES = [lambda x: x, lambda x: x, torch.clone, torch.detach, lambda x: x * 1, lambda x: x.flatten().view(x.shape)]
NORMS = [lambda x, w: rms(x) * w, lambda x, w: F.rms_norm(x, (16,), None, 1e-6), lambda x, w: layer_norm(x, w, w)]
ROPES = [interleaved, halves, into_slices, as_complex]


def single_fusions(choose, pick, activations, tables, weights):
    for _ in range(4):
        x, y, z = (pick(activations) for _ in range(3))
        product = y * z
        activations.append(
            choose.choice(
                [
                    lambda x, y, z, product: choose.choice(NORMS)(x, pick(weights)),
                    lambda x, y, z, product: rms(x) * y,
                    lambda x, y, z, product: layer_norm(x) * (1 + y) + z,
                    lambda x, y, z, product: choose.choice(ROPES)(x, pick([y, *tables]), pick([y, z, *tables])),
                    lambda x, y, z, product: pick([x, product]) + product,
                ]
            )(x, y, z, product)
        )
    return [pick(activations), activations[-1], pick(activations[-1:])]


def joint_fusion(choose, pick, activations, tables, weights):
    norm, rope, spelling = choose.choice(NORMS), choose.choice(ROPES), choose.randrange(3)
    first, second = ([pick(tables), pick(tables)] for _ in range(2))
    joined, repeats = [torch.cat(pair) for pair in zip(first, second, strict=True)], choose.random() < 0.5

    def stream():
        a = norm(pick(activations), pick(weights))
        a = rope(a, *first) if spelling else a
        if repeats:
            b = pick([a])
        else:
            b = norm(pick(activations), pick(weights))
            b = rope(b, *second) if spelling == 1 else b
        return torch.cat([a, b], 1) if spelling else rope(torch.cat([a, b], 1), *joined)

    query, key, value = stream(), stream(), torch.cat([pick(activations), pick(activations)], 1)
    return [query, key, value, pick([query, key, value])]


@pytest.mark.parametrize("build", [single_fusions, joint_fusion])
def test_compiled_equals_eager(build):
    draw, backend = Draw(torch.float32), MindieSDBackend(force=True)
    x, y, cos, sin, weight = draw(2, 5, 3, 16), draw(2, 5, 3, 16), draw(5, 1, 16), draw(5, 1, 16), draw(16)
    for seed in range(PROGRAMS):

        def program(x, y, cos, sin, weight, seed=seed):
            choose = random.Random(seed)

            def pick(values):
                return choose.choice(ALIASES)(choose.choice(values))

            return build(choose, pick, [x, y], [cos, sin], [weight, cos[0, 0]])

        inputs = x, (y, x, x[:])[seed % 3], cos, sin, weight
        traced = torch.fx.experimental.proxy_tensor.make_fx(lambda *inputs: program(*inputs))(*inputs)
        torch.compiler.reset()
        results, wanted = torch.compile(traced, backend=backend, fullgraph=True)(*inputs), program(*inputs)
        torch.testing.assert_close(results, wanted, atol=1e-4, rtol=1e-4, msg=lambda text: f"seed {seed}: {text}")  # noqa: B023
        assert shared_memory([*inputs, *results]) == shared_memory([*inputs, *wanted])
    assert backend.report.applied.keys() >= ({"norm_rope_concat"} if build is joint_fusion else {"rope", "adaln"})


def shared_memory(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [addresses.index(address) for address in addresses]
