import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mindiesd.compilation import MindieSDBackend
from mindiesd.testing.accuracy import assert_accurate


def moved(tree, device, dtype=None):
    def move(x):
        return (x.to(dtype) if dtype and x.is_floating_point() else x).to(device)

    if isinstance(tree, torch.nn.Module):
        return copy.deepcopy(tree)._apply(move)  # Module.to would put convolutions into a private format on the NPU
    return tree_map_only(torch.Tensor, move, tree)


def check(function, arguments, device="cpu", dynamic=False, backend=None):
    """Compiles it, compares with eager in dtype and layout and with float64 in value, and returns the fusions."""
    backend = backend or MindieSDBackend(force=True)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        exact, plain = function(*moved(arguments, "cpu", torch.float64)), function(*copy.deepcopy(arguments))
        results = compiled(*moved(arguments, device))
    for result, wanted, eager in zip(*map(tree_leaves, (results, exact, plain)), strict=True):
        assert result.dtype == eager.dtype
        assert device != "cpu" or result.stride() == eager.stride()
        assert_accurate(result, wanted, eager)
    return dict(backend.report.applied)
