"""Code that reads, writes, views and copies a quantised weight."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import linear

from mindiesd import ParametersInvalid, quantize

from .checks import INT8, ROUNDING, each_algorithm, float_layer, online, quantized_copy, relative_error
from .test_checkpoints import EXPORTED
from .toys import Toy, tokens

READS = {
    "arithmetic": lambda w: 2 * w + 1,
    "product": lambda w: tokens(3, 72).to(w.dtype) @ w.T,
    "linear with a slice": lambda w: linear(tokens(3, 8).to(w.dtype), w[2:, 8:16]),
    "linear of it": lambda w: linear(w, tokens(3, 72).to(w.dtype)),
    "norm": lambda w: torch.linalg.norm(w, dim=1),
    "cat": lambda w: torch.cat([w.data, w.detach().clone()], 1),
    "views": lambda w: w.view(11, 8, 9).permute(2, 0, 1)[3].reshape(-1) + 0,
    "chunks": lambda w: w.chunk(3, 1)[2].contiguous(),
    "rows": lambda w: nn.functional.embedding(torch.tensor([4, 1]), w),
    "copy": lambda w: torch.empty(11, 72).copy_(w),
    "list": lambda w: torch.tensor([w[3].tolist(), [w[2, 5].item()] * 72]),
    "array": lambda w: torch.tensor(w.float().numpy()),
    "file": lambda w: safetensors.torch.load(safetensors.torch.save({"w": w.data}))["w"],
    "integers": lambda w: w.to(torch.int8),
}
WRITES = {
    "copy": lambda w, x: w.copy_(x),
    "data": lambda w, x: setattr(w, "data", x.clone()),
    "data in place": lambda w, x: w.data.mul_(3).sub_(x),
    "item": lambda w, x: w.__setitem__((slice(2, 5), [1, 70]), 0.5),
    "view": lambda w, x: w.T[8:].unbind(1)[4].add_(x[0, 8:]),
    "out": lambda w, x: torch.add(x, w, out=w),
    "list": lambda w, x: torch._foreach_add_([w], [x]),
    "two views": lambda w, x: torch._foreach_add_([w[0], w[1]], 1),
    "init": lambda w, x: nn.init.zeros_(w),
}
each_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def weight_and_values(algorithm):
    weight = quantized_copy(float_layer(), algorithm).float().weight
    return weight, ROUNDING[algorithm](float_layer().weight.detach()).float()


@each_algorithm
@each_mode
def test_reading_gives_the_values(algorithm, mode):
    weight, values = weight_and_values(algorithm)
    assert (weight.dtype, weight.shape) == (torch.float32, values.shape)
    with mode():
        for name, read in READS.items():
            torch.testing.assert_close(read(weight), read(values), msg=name)


@each_algorithm
@each_mode
def test_writing_rounds_again(algorithm, mode):
    for name, write in WRITES.items():
        weight, values = weight_and_values(algorithm)
        with mode():
            for each in (weight, values):
                write(each, tokens(11, 72, dtype=torch.float32))
        assert weight.algorithm == algorithm
        assert (weight - values).norm() <= (0.015 if algorithm == INT8 else 0.05) * values.norm(), name


@each_algorithm
@pytest.mark.parametrize("size", [0.003, 0.03])
def test_a_change_far_smaller_than_the_rounding_is_kept_and_taken_back(algorithm, size):
    layer, left, right = float_layer(512, 256), *tokens(768, 4, dtype=torch.float32).split([256, 512])
    nn.init.normal_(layer.weight)
    weight, change = online(layer, algorithm).float().weight, left @ right.T * size / 2
    before = weight.dequantize()
    weight.data = weight.data + change  # as DoRA is fused
    assert ((weight - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)
    weight.data -= change
    assert relative_error(weight, before) < (0.01 if algorithm == INT8 else 0.03)


@each_algorithm
def test_writes_are_repeatable_and_unchanged_values_keep_their_codes(algorithm):
    weight, other = (quantized_copy(float_layer(), algorithm).weight for _ in range(2))
    random_state = torch.get_rng_state()
    weight.data = weight.dequantize()
    weight.copy_(weight.dequantize())
    for each in (weight, other):
        each.add_(tokens(11, 72) / 1000)
    assert torch.equal(weight.codes, other.codes)
    assert torch.equal(weight.scale, other.scale)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_weight_that_requires_a_gradient_is_trained():
    layer, x = quantize(Toy(), EXPORTED / "int8").float().blocks[0].up.requires_grad_(), tokens().float()
    layer(x).sum().backward()
    assert relative_error(layer.weight.grad, x.double().sum((0, 1)).expand(72, -1)) < 1e-5
    expected = layer.weight.detach() - 0.1 * layer.weight.grad.sign()
    torch.optim.Adam(layer.parameters(), 0.1).step()
    assert relative_error(layer.weight.detach(), expected) < 0.02


def test_on_every_device(device, served):
    layer, x = quantized_copy(float_layer(), served, device), tokens(11, 72)
    if device != "npu" or served == INT8:  # the stand-in has no arithmetic in FP8
        layer.weight.data.copy_(x.to(device))
        assert relative_error(layer.weight.dequantize(), ROUNDING[served](x)) < 0.003
    assert layer.cpu().weight.codes.is_cpu


def test_a_write_leaves_the_other_rows_and_a_failed_one_leaves_all():
    weight = quantized_copy(float_layer(), INT8).weight
    codes, scale = weight.codes.clone(), weight.scale.clone()
    weight[0] = 0
    for write in (lambda: weight.add_(torch.ones(3)), weight.t_, lambda: setattr(weight, "data", torch.ones(3))):
        with pytest.raises((RuntimeError, ParametersInvalid)):
            write()
    assert not weight[0].any()
    assert torch.equal(weight.codes[1:], codes[1:])
    assert torch.equal(weight.scale[1:], scale[1:])


def test_a_collective_writes_to_the_weight(tmp_path):
    """DistributedDataParallel broadcasts a large weight on its own."""
    weight, values = weight_and_values(INT8)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        dist.all_gather([weight.data], -values)
        nn.parallel.DistributedDataParallel(nn.ParameterList([weight, nn.Parameter(torch.ones(1).double())]))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(weight.dequantize(), -values)


def test_smoothing_is_part_of_the_values():
    layer, original = quantize(Toy(), EXPORTED / "int8").float().blocks[0].up, Toy(torch.float64).blocks[0].up
    assert relative_error(layer.weight, original.weight) < 0.02
    layer.weight.data *= 2
    assert relative_error(layer(tokens()), linear(tokens().double(), 2 * original.weight, original.bias)) < 0.03


class Casting(nn.Linear):
    def forward(self, x):
        return 2 * linear(x.to(self.weight.dtype), self.weight.to(x.device), self.bias)


class Reading(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize(
    "make",
    [lambda: Casting(8, 8), lambda: Reading(8, 8), lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)],
)
@torch.no_grad()
def test_modules_that_use_the_weight_themselves(make):
    torch.manual_seed(0)
    model, x = make().eval(), tokens(2, 5, 8, dtype=torch.float32)
    expected = model(x)
    online(model).float()
    assert all(layer.weight.algorithm == INT8 for layer in model.modules() if isinstance(layer, nn.Linear))
    torch.compiler.reset()
    for each in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        assert relative_error(each(x), expected) < 0.02
