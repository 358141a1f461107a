"""Enabled models under torch.compile: one graph for dense attention and one for sparse, whatever the step or layer."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from mindiesd.integrations.diffusers import enable_rainfusion

from .. import models
from ..models import IMAGE, VIDEO
from .expected import BLOCK, assert_close, expected


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def test_a_whole_model_that_was_compiled_first():
    plain, graphs = models.flux(num_layers=0), CompileCounterWithBackend("aot_eager")
    model = torch.compile(models.flux(num_layers=0), backend=graphs)
    enable_rainfusion(model, dense_steps=1, block_size=BLOCK)
    for timestep in (900.0, 700.0, 500.0, 900.0, 700.0):
        inputs = models.flux_inputs(timestep)
        wanted = plain(**inputs).sample if timestep == 900 else expected(plain, inputs, IMAGE)
        assert_close(model(**inputs).sample, wanted)
    assert graphs.frame_count == 2


def test_repeated_blocks_share_one_graph():
    plain, model, graphs = models.wan(), models.wan(), CompileCounterWithBackend("aot_eager")
    enable_rainfusion(model, block_size=BLOCK)
    model.compile_repeated_blocks(backend=graphs, fullgraph=True)
    for timestep in (900.0, 700.0):
        inputs = models.wan_inputs(timestep)
        assert_close(model(**inputs).sample, expected(plain, inputs, VIDEO))
    assert graphs.frame_count == (2 if torch.__version__ < "2.8" else 1)  # 2.7 tells any two processors apart


def test_text_lengths_become_symbolic():
    plain, model, graphs = (
        models.hunyuan(num_layers=0),
        models.hunyuan(num_layers=0),
        CompileCounterWithBackend("eager"),
    )
    enable_rainfusion(model, block_size=BLOCK)
    model.single_transformer_blocks[0].compile(backend=graphs, fullgraph=True)
    for length in (2, 3, 4, 6):
        inputs = {name: x[:1] for name, x in models.hunyuan_inputs(lengths=(length, 1)).items()}
        assert_close(model(**inputs).sample, expected(plain, inputs, VIDEO))
    assert graphs.frame_count == 2
