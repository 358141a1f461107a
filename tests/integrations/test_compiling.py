"""Sparse models under torch.compile and torch.export: one graph, whatever the step, the layer or the padding."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from mindiesd import sparsify

from .. import models
from ..models import IMAGE, VIDEO
from .expected import BLOCK, SMALL, assert_close, differ, expected, rainfusion
from .test_plans import FIXTURE, SHARPNESS
from .toys import TOKENS, WIDTH, Toy, tokens

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_whole_model_that_was_compiled_first():
    plain, graphs = models.flux(num_layers=0), CompileCounterWithBackend("aot_eager")
    model = torch.compile(models.flux(num_layers=0), backend=graphs, fullgraph=True)
    rainfusion(model, dense_steps=1)
    for timestep in (900.0, 700.0, 500.0, 900.0, 700.0):
        inputs = models.flux_inputs(timestep)
        wanted = plain(**inputs).sample if timestep == 900 else expected(plain, inputs, IMAGE)
        assert_close(model(**inputs).sample, wanted)
    assert graphs.frame_count == 1


def test_repeated_blocks_share_one_graph():
    plain, model, graphs = models.wan(), models.wan(), CompileCounterWithBackend("aot_eager")
    sparse = sparsify(model, method="rainfusion", block_size=BLOCK, min_tokens=0)
    model.compile_repeated_blocks(backend=graphs, fullgraph=True)
    for timestep in (900.0, 700.0):
        inputs = models.wan_inputs(timestep)
        assert_close(model(**inputs).sample, expected(plain, inputs, VIDEO, dense_layers=[0]))
    assert graphs.frame_count == 1
    calls = [(layer.sparse_calls, layer.dense_calls) for layer in sparse.report().layers]
    assert calls == [(0, 2), (0, 2), (2, 0), (0, 2)]


def test_text_lengths_compile_nothing_again():
    plain, model = models.hunyuan(num_layers=0), models.hunyuan(num_layers=0)
    rainfusion(model)
    model.single_transformer_blocks[0].compile(backend=(graphs := CompileCounterWithBackend("eager")), fullgraph=True)
    for length in (2, 3, 7):
        inputs = models.hunyuan_inputs(lengths=(length, 7))
        assert_close(model(**inputs).sample, expected(plain, inputs, VIDEO))
    assert graphs.frame_count == 1


def test_a_plans_sparsities_share_one_graph():
    model, graphs = Toy(SHARPNESS), CompileCounterWithBackend("eager")
    with sparsify(model, plan=FIXTURE) as sparse, sparse.step(1, 2):
        wanted = model(tokens())
        for block in model.blocks:
            block.sharpness = torch.tensor(block.sharpness)
            block.compile(backend=graphs, fullgraph=True)
        assert_close(model(tokens()), wanted)
    assert graphs.frame_count == 1


def test_a_compiled_function_follows_sparsify_and_remove():
    torch.manual_seed(0)
    model, x = torch.nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True), tokens()
    function = torch.compile(lambda x: model(x) * 2, backend="eager", fullgraph=True)
    dense = function(x)
    with sparsify(model, **SMALL):
        assert differ(function(x), dense)
        assert_close(function(x), model(x) * 2)
    assert torch.equal(function(x), dense)


def test_a_graph_break_within_a_layer():
    model = Toy((1.0,))
    model.blocks[0].project.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    with sparsify(model, **SMALL) as sparse:
        assert_close(torch.compile(model, backend="eager")(tokens()), model(tokens()))
    assert [layer.sparse_calls for layer in sparse.report().layers] == [2]


@torch.enable_grad()
def test_gradients_with_dynamic_shapes_and_checkpointing():
    class Checkpointed(Toy):
        def forward(self, x, **options):
            return torch.utils.checkpoint.checkpoint(self.blocks[0], x, use_reentrant=False, **options)

    model = Checkpointed((1,))
    with torch.inference_mode():
        sparse = sparsify(model, **SMALL)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count, stance in ((TOKENS, "default"), (200, "fail_on_recompile")):
        x, mask = tokens(count, batch=3).requires_grad_(), (torch.arange(count) < 190)[None]
        with torch.compiler.set_stance(stance):
            assert_close(*(torch.autograd.grad(f(x, attn_mask=mask).square().sum(), x) for f in (compiled, model)))
    assert sparse.report().layers[0].sparse_calls == 4


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_stands_alone(strict):
    model, file, mask = Toy((1.0, 1.0)), io.BytesIO(), (torch.arange(TOKENS) < 200)[None]
    with sparsify(model, block_size=BLOCK, min_tokens=0):
        torch.export.save(torch.export.export(model, (tokens(),), {"attn_mask": mask}, strict=strict), file)
        wanted = model(tokens(), attn_mask=~mask.flip(1) | mask.roll(9))
    file.seek(0)
    assert_close(torch.export.load(file).module()(tokens(), attn_mask=~mask.flip(1) | mask.roll(9)), wanted)


def test_an_exported_model_reads_its_grid_when_it_runs():
    model, inputs = models.flux(num_layers=0), models.flux_inputs(ids=models.image_ids(10, 16))
    wanted = expected(model, inputs, [(1, 10, 16)])
    rainfusion(model)
    program = torch.export.export(model, (), models.flux_inputs() | {"return_dict": False})
    assert_close(program.module()(**inputs, return_dict=False)[0], wanted)
