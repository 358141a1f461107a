"""Settings, the report and the hand-over to Inductor."""

import importlib.metadata

import pytest
import torch
import torch.nn.functional as F

from mindiesd import ParametersInvalid
from mindiesd.compilation import CompilationConfig, MindieSDBackend, default_backend
from mindiesd.compilation.compiliation_config import FLAGS, FusionPatterns
from mindiesd.testing.record import Draw
from mindiesd.utils import ConfigError

from .checks import check
from .test_patterns import joint, rms, two_streams


def norm_and_gate(x, gate):
    return x + rms(x) * gate


def test_the_entry_point_with_inductor_and_its_caches():
    """Large enough to be fused by default. Plain Inductor goes first, and its cache entry must not serve ours."""
    assert importlib.metadata.entry_points(group="torch_dynamo_backends")["mindiesd"].load() is default_backend
    x, gate = torch.randn(2, 256, 512), torch.randn(2, 1, 512)
    torch.compile(norm_and_gate)(x, gate)
    before = default_backend.report.applied.copy()
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(norm_and_gate, backend="mindiesd", options={"size-asserts": True})
        compiled(x, gate)
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(compiled(x, gate), norm_and_gate(x, gate))
        assert [event.name for event in profile.events() if "mindiesd" in event.name] == ["mindiesd::rms_norm"]
    assert default_backend.report.applied - before == {"rms_norm": 2}


def test_by_default_only_what_pays_is_applied(device, graphs):
    backend = MindieSDBackend()
    applied = check(norm_and_gate, (torch.randn(2, 3, 8), torch.randn(2, 1, 8)), device, backend=backend)
    assert backend.report.matched == {"rms_norm": 1, "residual_gate_add": 1}
    assert applied == (backend.report.matched if device == "npu" else {})
    rows = [line.split() for line in str(backend.report).splitlines()]
    assert ["rms_norm", "1", str(int(device == "npu"))] in rows
    assert ["rope", "0", "0"] in rows


@pytest.mark.parametrize(
    ("flag", "applied"),
    [
        ("enable_norm_rope_concat", {"rms_norm": 4, "rope": 2}),
        ("enable_wan_rope", {"rms_norm": 4}),
        ("enable_rms_norm", {"rope": 2}),
    ],
)
def test_a_flag_turns_its_fusion_off(flag, applied, graphs):
    setattr(CompilationConfig.fusion_patterns, flag, False)
    assert check(joint, two_streams(Draw(torch.float32))) == applied


def test_every_flag_that_a_fusion_names_exists():
    assert {f"enable_{flag}" for flags in FLAGS.values() for flag in flags} == set(FusionPatterns.__slots__) - {
        "enable_mul_add",
        "enable_minimax_h3_swiglu",
    }
    with pytest.raises(AttributeError):
        CompilationConfig.fusion_patterns.enable_roep = False
    with pytest.raises(RuntimeError, match="cannot be instantiated"):
        CompilationConfig()


@pytest.mark.parametrize("enabled", [False, True])
def test_the_fast_gelu_is_opt_in_and_brings_its_gradient(enabled, device, graphs):
    if enabled:
        CompilationConfig.fusion_patterns.enable_fast_gelu = True
    x, backend = torch.linspace(-4, 4, 50).to(device).requires_grad_(), MindieSDBackend()
    tanh = torch.nn.GELU("tanh")
    result = torch.compile(lambda x: tanh(x) + F.gelu(x), backend=backend, fullgraph=True)(x)
    exact = x.detach().cpu().double().requires_grad_()
    expected = (exact * torch.sigmoid(1.702 * exact) if enabled else tanh(exact)) + F.gelu(exact)
    torch.testing.assert_close(result.cpu(), expected.float())
    gradients = [torch.autograd.grad(y.sum(), leaf)[0].cpu().float() for y, leaf in ((result, x), (expected, exact))]
    torch.testing.assert_close(*gradients)
    assert backend.report.applied["fast_gelu"] == enabled


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("aclgraph_only", True),
        ("aclgraph_with_compile", True),
        ("aclgraph_lazy_capture", True),
        ("aclgraph_max_entries", 4),
        ("safe_output_mode", False),
        ("fusion_patterns", {}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value, monkeypatch):
    compiled = torch.compile(torch.sin, backend=MindieSDBackend())
    monkeypatch.setattr(CompilationConfig, name, value)
    with pytest.raises(ConfigError, match=f"CompilationConfig.{name} must be"):
        MindieSDBackend()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=f"CompilationConfig.{name} must be"):
        compiled(torch.ones(3))


def test_force_is_a_flag():
    with pytest.raises(ParametersInvalid, match="force must be a bool"):
        MindieSDBackend(force="no")


@pytest.mark.npu
def test_inductors_modes_are_refused_on_the_npu():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="max-autotune"):
        torch.compile(torch.sin, backend=MindieSDBackend(), mode="max-autotune")(torch.ones(3).to("npu"))


def test_graphs_are_dumped(tmp_path, monkeypatch, graphs):
    monkeypatch.setattr(CompilationConfig, "graph_log_url", str(tmp_path / "new"))
    check(rms, (torch.randn(3, 8),))
    fused, traced = (path.read_text() for path in sorted((tmp_path / "new").iterdir()))
    assert ("mindiesd.rms_norm" in fused, "rsqrt.default" in fused) == (True, False)
    assert ("mindiesd.rms_norm" in traced, "rsqrt.default" in traced) == (False, True)


def test_weights_and_epsilons_that_change_are_seen(graphs):
    from diffusers.models.normalization import RMSNorm

    backend, x = MindieSDBackend(force=True), torch.randn(3, 8)
    norm = RMSNorm(8, eps=1e-6).requires_grad_(False)
    compiled = torch.compile(norm, backend=backend, dynamic=True)
    for eps in (1e-6, 1e-6, 2.0):
        norm.eps = eps
        norm.weight.normal_()
        torch.testing.assert_close(compiled(x), F.rms_norm(x, (8,), norm.weight, eps))
    assert backend.report.applied == {"rms_norm": 2}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_under_other_modes(mode, graphs):
    def project(x, w):
        return rms(x @ w).type_as(x @ w)

    backend = MindieSDBackend(force=True)
    with mode():
        x, w = torch.randn(2, 8, 8)
        result = torch.compile(project, backend=backend)(x, w)
        torch.testing.assert_close(result, project(x, w))
    assert backend.report.applied == {"rms_norm": 1}
