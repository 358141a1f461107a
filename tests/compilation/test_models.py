"""Unmodified diffusers models: the exact fusions, and the values."""

from collections import Counter

import pytest
import torch

from mindiesd import sparsify
from mindiesd.compilation import MindieSDBackend
from mindiesd.testing.accuracy import assert_accurate

from .. import models
from .checks import moved

JOINT_BLOCK = Counter(adaln=4, residual_gate_add=4, norm_rope_concat=1)
PER_BLOCK = {
    "wan": Counter(adaln=2, residual_gate_add=2, rms_norm=4, rope=2),
    "flux": JOINT_BLOCK,
    "qwen_image": JOINT_BLOCK,
    "hunyuan": JOINT_BLOCK,
}
FLUX_SINGLE_BLOCK = Counter(adaln=1, residual_gate_add=1, rms_norm=2, rope=2)
# Each ends with one more AdaLN. The last block's text output is unused, so its AdaLN and two gates are never traced.
UNUSED_TEXT = Counter(adaln=1, residual_gate_add=2)
WHOLE = {
    "wan": PER_BLOCK["wan"] + PER_BLOCK["wan"] + Counter(adaln=1),
    "flux": JOINT_BLOCK + FLUX_SINGLE_BLOCK + Counter(adaln=1),
    "qwen_image": JOINT_BLOCK + JOINT_BLOCK - UNUSED_TEXT + Counter(adaln=1, rms_norm=1),
    "hunyuan": JOINT_BLOCK - UNUSED_TEXT + Counter(adaln=1),
}


def tiny(name, blocks, width):
    """Three heads and two timesteps, so that neither heads nor samples can be mixed up unnoticed."""
    sizes, timesteps = {"num_attention_heads": 3, "num_layers": blocks}, (500.0, 20.0)
    grid = {"height": 5, "width": width}
    if name == "flux":
        return models.flux(**sizes), models.flux_inputs(timesteps, models.image_ids(**grid))
    if name == "hunyuan":
        sizes |= {"num_single_layers": 0, "num_refiner_layers": 0}
    return getattr(models, name)(**sizes), getattr(models, f"{name}_inputs")(timesteps, **grid)


def build(name, dtype, blocks=1, size=4):
    """Norm weights start as ones, which would hide a mix-up between them."""
    model, arguments = tiny(name, blocks, size)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return moved(model, "cpu", dtype), moved(arguments, "cpu", dtype)


@torch.no_grad()
def compare(compiled, model, arguments, device, monkeypatch):
    result = compiled(**moved(arguments, device))[0]
    with monkeypatch.context() as patch:
        patch.setattr("diffusers.models.normalization.is_torch_npu_available", lambda: False)
        exact = moved(model, "cpu", torch.float64)(**moved(arguments, "cpu", torch.float64))[0]
        plain = model(**arguments)[0]
    assert result.dtype == plain.dtype
    assert_accurate(result, exact, plain)


def first_block(model):
    return (model.blocks if hasattr(model, "blocks") else model.transformer_blocks)[0]


@pytest.mark.parametrize(
    ("name", "blocks", "dtype"),
    [
        ("wan", 2, torch.bfloat16),
        ("flux", 1, torch.float16),
        ("qwen_image", 2, torch.float32),
        ("hunyuan", 1, torch.bfloat16),
    ],
    ids=str,
)
def test_a_whole_model(name, blocks, dtype, device, graphs, monkeypatch):
    model, arguments = build(name, dtype, blocks=blocks)
    backend = MindieSDBackend(force=True)
    compare(torch.compile(moved(model, device), backend=backend), model, arguments, device, monkeypatch)
    assert backend.report.applied == backend.report.matched == WHOLE[name]
    # Nothing that a fusion replaced is still computed. Wan has one plain layer norm per block.
    left = Counter(str(node.target).split(".")[-2] for g in graphs for node in g.graph.nodes if "." in str(node.target))
    assert [left[step] for step in ("mean", "unbind", "view_as_complex", "slice_scatter")] == [0] * 4
    assert left["rsqrt"] == (blocks if name == "wan" and device != "npu" else 0)


@pytest.mark.parametrize(
    ("name", "dtype", "target"),
    [
        ("qwen_image", torch.bfloat16, "cpu"),
        pytest.param("flux", torch.float32, "npu", marks=pytest.mark.npu),
        pytest.param("wan", torch.float16, "cuda", marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_block_with_dynamic_shapes(name, dtype, target, monkeypatch):
    """Through Inductor's code generator too. One model for each device, because this takes long."""
    model, _ = build(name, dtype)
    compiled, backend = moved(model, target), MindieSDBackend(force=True)
    first_block(compiled).compile(backend=backend, dynamic=True, fullgraph=True)
    for size in (4, 9):
        compare(compiled, model, build(name, dtype, size=size)[1], target, monkeypatch)
    assert backend.report.graphs == 1
    assert backend.report.applied == PER_BLOCK[name]


def test_training_keeps_its_gradients(device, graphs):
    model, arguments = build("wan", torch.float32)
    versions = [moved(model, device), moved(model, "cpu", torch.float64), model]
    backend = MindieSDBackend(force=True)
    first_block(versions[0]).compile(backend=backend, fullgraph=True)
    for version in versions:
        weight = version.proj_out.weight
        version(**moved(arguments, weight.device, weight.dtype))[0].square().sum().backward()
    # The norms keep their statistics for the backward pass, and so stay as they are.
    assert backend.report.applied["rope"] == 2
    for ours, exact, _ in zip(*(first_block(version).parameters() for version in versions), strict=True):
        torch.testing.assert_close(ours.grad.cpu().double(), exact.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["wan", "flux"])
@torch.no_grad()
def test_with_rainfusion_enabled(name, graphs):
    """The fusions are those of the dense model, around a sparse attention."""
    model, arguments = build(name, torch.float32, size=16)
    dense, backend = model(**arguments)[0], MindieSDBackend(force=True)
    sparsify(model, method="rainfusion", min_tokens=0, dense_layers=(), block_size=8, compensate=name == "wan")
    sparse = model(**arguments)[0]
    first_block(model).compile(backend=backend, fullgraph=True)
    assert (model(**arguments)[0] - sparse).norm() < 0.01 * (dense - sparse).norm()
    assert backend.report.applied == PER_BLOCK[name]
    called = {str(node.target) for node in graphs[0].graph.nodes}
    assert "mindiesd_models.attend.default" in called
