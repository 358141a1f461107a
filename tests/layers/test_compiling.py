"""The wrappers and layers outside attention trace whole, with static and with dynamic shapes."""

import pytest
import torch

import mindiesd
from mindiesd import CacheAgent, CacheConfig, TimestepManager, layers
from mindiesd.testing import RECORDS
from mindiesd.testing.record import ATTENTION_KERNELS

from .reference import draw

pytestmark = pytest.mark.parametrize("dynamic", [False, True])
NORM, RMS, LINEAR = torch.nn.LayerNorm(8), mindiesd.RMSNorm(8), mindiesd.Linear(8, 4)
LAYERS = {
    "RMSNorm": lambda x: (RMS(x), RMS(x, if_fused=False)),
    "Linear": LINEAR,
    "fast_layernorm": lambda x: [layers.fast_layernorm(NORM, x, 1, fused) for fused in (True, False)],
    "layernorm_scale_shift": lambda x: [layers.layernorm_scale_shift(NORM, x, x[0, :1], x, f) for f in (True, False)],
    "get_activation_layer": lambda x: [layers.get_activation_layer(name)(x) for name in ("GELU-fast", "silu")],
    "muls_add": lambda x: layers.muls_add(x, x, 0.1),
    "residual_gate_add": lambda x: layers.residual_gate_add(x, x, x[:, :1]),
    "rotary_position_embedding": lambda x: (
        layers.rotary_position_embedding(x, x[:, 0], x[:, 1]),
        layers.rotary_position_embedding(x[None], x[0], x[1], "rotated_interleaved", head_first=True),
    ),
}


def compiled(function, dynamic):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="eager")


@pytest.mark.parametrize("name", [name for name in layers.__all__ if "attention" not in name])
def test_layer(name, dynamic):
    function = compiled(LAYERS[name], dynamic)
    torch.testing.assert_close(function(draw(2, 3, 8).float()), LAYERS[name](draw(2, 3, 8).float()))
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(function(draw(4, 5, 8).float()), LAYERS[name](draw(4, 5, 8).float()))


@pytest.mark.parametrize(
    "record",
    [r for r in RECORDS if r.implementation != ATTENTION_KERNELS and r.name.split("_")[0] != "la"],
    ids=lambda record: record.name,
)
def test_wrapper(record, dynamic):
    renamed = {"query": "x", "key": "cos", "value": "sin"} if record.name == "rope" else {}
    arguments = {renamed.get(name, name): value for name, value in record.samples[0].make(torch.float16).items()}
    torch.testing.assert_close(compiled(record.wrapper, dynamic)(**arguments), record.wrapper(**arguments))


@pytest.mark.parametrize("method", ["attention_cache", "dit_block_cache"])
def test_a_step_that_uses_the_cache(method, dynamic):
    """Requests are told apart as without compiling, and the block is compiled, but not once for each step."""
    graphs = []

    def run(wrap):
        agent = CacheAgent(CacheConfig(method, blocks_count=2, steps_count=4, step_interval=2))

        def block(hidden_states):
            return hidden_states.sin()

        def step(x):
            for _ in range(2):
                x = agent.apply(block, hidden_states=x)
            return x

        step = wrap(step)
        return [step(draw(16, 8, seed=min(n, 1)).float() * 0.95**n) for n in range(7)]

    torch.compiler.reset()
    found = run(
        lambda step: torch.compile(step, dynamic=dynamic, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    torch.testing.assert_close(found, run(lambda step: step))
    assert 1 <= len(graphs) <= 2


def test_reading_the_timestep(dynamic):
    function = compiled(lambda x: x * TimestepManager.get_timestep_idx(), dynamic)
    for index in (2, 3):
        TimestepManager.set_timestep_idx(index)
        assert function(torch.ones(2)).tolist() == [index] * 2
