"""A whole tiny Wan, against the CPU."""

import copy

import pytest
import torch

from mindiesd import sparsify
from mindiesd.compilation import MindieSDBackend

pytestmark = pytest.mark.npu
RAINFUSION = {"method": "rainfusion"}
METHODS = {"dense": None, "sparse": RAINFUSION, "compensated": RAINFUSION | {"compensate": True}, "clustered": {}}


@pytest.mark.parametrize(
    ("method", "is_compiled"), [*((name, False) for name in METHODS), ("dense", True), ("clustered", True)]
)
@torch.no_grad()
def test_wan_agrees_with_the_cpu(method, is_compiled):
    from ..models import wan, wan_inputs  # diffusers is slow to import, and most runs of this folder leave this out

    on_cpu, inputs = wan(num_layers=1), wan_inputs(frames=4, height=8, width=16)
    on_npu = copy.deepcopy(on_cpu).to("npu", torch.float16)
    dense = on_cpu(**inputs).sample
    if METHODS[method] is not None:
        handles = [sparsify(x, 0.7, min_tokens=0, dense_layers=(), **METHODS[method]) for x in (on_cpu, on_npu)]
    expected = on_cpu(**inputs).sample
    if is_compiled:
        torch.compiler.reset()
        on_npu = torch.compile(on_npu, backend=MindieSDBackend())
    found = on_npu(**{name: x.to("npu", torch.float16) for name, x in inputs.items()}).sample.cpu().float()
    error = (found - expected).norm() / expected.norm()
    assert error < (4e-3 if method == "clustered" else 2e-3)  # rounding moves some tokens to other clusters
    assert method == "dense" or handles[1].report().layers[0].kept == handles[0].report().layers[0].kept < 1
    assert method != "sparse" or error < (dense - expected).norm() / expected.norm() / 2
