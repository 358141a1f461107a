import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func

from mindiesd.compilation import CompilationConfig, FusionPatterns


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(CompilationConfig, "fusion_patterns", FusionPatterns())


@pytest.fixture
def graphs(monkeypatch):
    """Collects the graphs that would go to Inductor's code generator, and runs them as they are, in far less time."""
    seen = []

    def run(graph, *args, **settings):
        seen.append(graph)
        return make_boxed_func(graph.forward)

    monkeypatch.setattr("mindiesd._torch.compile_fx_inner", run)
    return seen
