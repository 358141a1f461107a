"""The back end: fuses each forward graph, then hands it to Inductor or, on the NPU, runs it as traced."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch.fx import GraphModule

from .._arguments import as_flag
from .._files import replacing
from .._torch import aot_autograd, functorch_config, inductor_mode_options, tree_leaves
from ..utils import ConfigError, rank0_logger
from .before_autograd import fix_epsilons, use_fast_gelu
from .compiliation_config import CompilationConfig, enabled_fusions
from .policy import Policy
from .report import FusionReport
from .rewrite import fuse

_graph_numbers = itertools.count()


class MindieSDBackend:
    """For `torch.compile(model, backend=MindieSDBackend())`.

    Args:
        force: Apply every enabled fusion, even on a device where it is not known to be faster.

    Attributes:
        report: How often each pattern matched and was applied.
    """

    def __init__(self, *, force: bool = False) -> None:
        self._force = as_flag(force, "force")
        self.report = FusionReport()
        enabled_fusions()  # a bad setting is clearer here than from inside torch.compile

    def __call__(
        self,
        graph: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """torch.compile's `mode` and `options` go to Inductor."""
        # Counted apart, because Dynamo may abandon this attempt and trace again.
        found = FusionReport()
        policy = Policy(enabled_fusions(), self._force, found)
        for module in _with_subgraphs(graph):
            fix_epsilons(module)
            if "fast_gelu" in policy.enabled:
                use_fast_gelu(module, policy)
        if not _uses_npu(graph):
            compiled = _with_inductor(graph, example_inputs, policy, mode, options)
        elif mode or options:
            raise ConfigError(f"mode and options are Inductor's, which the NPU does not use, got {mode or options!r}")
        else:
            compiled = _as_traced(graph, example_inputs, policy)
        self.report.graphs += 1
        self.report.matched.update(found.matched)
        self.report.applied.update(found.applied)
        if found.matched:
            counts = (f"{name} {found.applied[name]} of {count}" for name, count in found.matched.items())
            rank0_logger.info("fusions applied to a graph: %s", ", ".join(counts))
        return compiled


default_backend = MindieSDBackend()  # what backend="mindiesd" means


def _with_subgraphs(graph: GraphModule) -> Iterator[GraphModule]:
    return (module for module in graph.modules() if isinstance(module, GraphModule))


def _uses_npu(graph: GraphModule) -> bool:
    examples = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes])
    return any(isinstance(x, torch.Tensor) and x.device.type == "npu" for x in examples)


def _fuse_forward(graph: GraphModule, policy: Policy, for_inductor: bool) -> None:
    number = next(_graph_numbers)
    _dump(graph, f"{number}-traced")
    for module in _with_subgraphs(graph):
        fuse(module, policy, for_inductor)
    _dump(graph, f"{number}-fused")


def _dump(graph: GraphModule, name: str) -> None:
    if CompilationConfig.graph_log_url is not None:
        folder = Path(CompilationConfig.graph_log_url)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{os.getpid()}-{name}.txt") as partial:
            partial.write_text(graph.print_readable(print_output=False), encoding="utf-8")


def _with_inductor(
    graph: GraphModule, inputs: Sequence[Any], policy: Policy, mode: str | None, options: dict[str, Any] | None
) -> Any:
    from .._torch import compile_fx, compile_fx_inner

    def fuse_and_compile(forward: GraphModule, *args: Any, **settings: Any) -> Any:
        if not settings.get("is_backward"):
            _fuse_forward(forward, policy, for_inductor=True)
        return compile_fx_inner(forward, *args, **settings)

    settings = inductor_mode_options(mode or "default") | {k.replace("-", "_"): v for k, v in (options or {}).items()}
    # That cache is keyed on the graph before fusion, so it would mix our results with plain Inductor's.
    # Inductor's own cache, which saves most of the time, is keyed on the graph after it.
    with functorch_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(graph, inputs, inner_compile=fuse_and_compile, config_patches=settings)


def _as_traced(graph: GraphModule, inputs: Sequence[Any], policy: Policy) -> Any:
    def run(module: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(module.forward)

    def fuse_and_run(forward: GraphModule, example_inputs: Sequence[Any]) -> Any:
        _fuse_forward(forward, policy, for_inductor=False)
        return run(forward, example_inputs)

    return aot_autograd(fw_compiler=fuse_and_run, bw_compiler=run, keep_inference_input_mutations=True)(graph, inputs)
