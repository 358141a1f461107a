"""A whole tiny Wan, against the CPU."""

import copy

import pytest
import torch

from mindiesd.compilation import MindieSDBackend
from mindiesd.integrations.diffusers import enable_rainfusion

pytestmark = pytest.mark.npu
METHODS = {"dense": None, "sparse": {}, "compensated": {"compensate": True}}


@pytest.mark.parametrize(
    ("method", "is_compiled"), [*((name, False) for name in METHODS), ("dense", True), ("compensated", True)]
)
@torch.no_grad()
def test_wan_agrees_with_the_cpu(method, is_compiled):
    from ..models import wan, wan_inputs  # diffusers is slow to import, and most runs of this folder leave this out

    on_cpu, inputs = wan(num_layers=1), wan_inputs(frames=4, height=8, width=16)
    on_npu = copy.deepcopy(on_cpu).to("npu", torch.float16)
    dense = on_cpu(**inputs).sample
    if METHODS[method] is not None:
        for model in (on_cpu, on_npu):
            enable_rainfusion(model, 0.7, **METHODS[method])
    expected = on_cpu(**inputs).sample
    if is_compiled:
        torch.compiler.reset()
        on_npu = torch.compile(on_npu, backend=MindieSDBackend())
    found = on_npu(**{name: x.to("npu", torch.float16) for name, x in inputs.items()}).sample.cpu().float()
    error = (found - expected).norm() / expected.norm()
    assert error < 2e-3
    assert method != "sparse" or error < (dense - expected).norm() / expected.norm() / 2
