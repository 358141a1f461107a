import os
import shlex
import sys

import pytest
import torch
from rich.console import Console

from mindiesd import layers
from mindiesd.testing import RECORDS, accuracy
from mindiesd.testing.record import find_operator
from mindiesd.testing.routes import ROUTES

from .. import cann
from ..helpers import ROOT, run_python


@pytest.fixture
def broken_rms_norm(monkeypatch):
    """Wrong by 5% in float16 for one sample, and raising for another."""

    def rms_norm(x, **rest):
        if x.dtype == torch.float16 and x.shape == (3, 17):
            raise RuntimeError("[bold]kernel\x1b failed")
        return torch.ops.mindiesd.rms_norm(x, **rest) * (1.05 if x.dtype == torch.float16 and x.dim() == 4 else 1)

    monkeypatch.setattr(accuracy, "find_operator", lambda name: rms_norm if "rms" in name else find_operator(name))


def test_every_operator_passes(mindiesd, device):
    report = mindiesd("check", "--device", device, "--dtype", "bf16", "--json")
    assert [row["operator"] for row in report["results"]] == [record.name for record in RECORDS]
    assert all(row["status"] == "ok" and row["error"] <= row["allowed"] for row in report["results"])
    expected = {route.name: "ok" for route in ROUTES} | ({"mix_attention": "unsupported"} if device == "npu" else {})
    assert [(row["operator"], row["status"]) for row in report["routes"]] == list(expected.items())
    assert 0 < report["results"][0]["plain_error"] < 2**-6
    assert (report["results"][0]["refused"] > 0) == (device == "npu")


def test_the_routes_pass_in_the_other_dtypes(mindiesd):
    report = mindiesd(
        "check", *(route.name for route in ROUTES), "--device", "cpu", "--dtype", "fp16", "--dtype", "fp32", "--json"
    )
    assert (report["results"], len(report["routes"])) == ([], 2 * len(ROUTES))


def test_a_wrong_gradient_fails_its_route(mindiesd, monkeypatch):
    right = layers.attention_forward
    monkeypatch.setattr(layers, "attention_forward", lambda key, **rest: right(key=key.lerp(key.detach(), 0.1), **rest))
    output = mindiesd("check", "attention_forward", "--device", "cpu", "--dtype", "fp16", "--sample", "causal", code=1)
    assert "reproduce: mindiesd check attention_forward --device cpu --dtype float16 --sample causal" in output


def test_a_failure_prints_the_command_that_reproduces_it(mindiesd, broken_rms_norm):
    output = mindiesd("check", "rms_norm", "mul_add", "--device", "cpu", code=1)
    assert "FAILED 2" in output
    assert r"RuntimeError: [bold]kernel\x1b failed" in output
    assert "x=float16[2, 5, 3, 128] strides [5760, 1152, 128, 1]" in output
    commands = [shlex.split(line)[2:] for line in output.splitlines() if "reproduce:" in line]
    failures = [mindiesd(*command, "--json", code=1)["failures"] for command in commands]
    assert [(f["sample"], f["dtype"]) for (f,) in failures] == [
        ("heads_of_a_fused_buffer", "float16"),
        ("other_half_dtype", "float16"),
    ]
    mindiesd("check", "rms_norm", "--device", "cpu", "--dtype", "float32")
    assert "cpu FAILED" in mindiesd("ops")


def test_an_operator_that_writes_to_its_input_fails(mindiesd, monkeypatch):
    def fast_gelu(x):
        result = torch.ops.mindiesd.fast_gelu(x)
        x.zero_()
        return result

    monkeypatch.setattr(accuracy, "find_operator", lambda name: fast_gelu)
    assert "changed its input x" in mindiesd("check", "fast_gelu", "--device", "cpu", code=1)


def test_no_name_is_cut_in_a_narrow_terminal(mindiesd, monkeypatch):
    for module in ("options", "ops"):
        monkeypatch.setattr(sys.modules[f"mindiesd.cli.{module}"], "plain_console", lambda: Console(width=80))
    assert "block_sparse_attention bfloat16 1/1" in mindiesd("check", "2", "--device", "cpu", "--sample", "no_mask")
    mindiesd("check", "muls_add", "--device", "cpu")
    output = mindiesd("ops")
    assert "…" not in output
    assert all(word in output for word in ("on 950 aclnnBlockSparseAttention", "Hopper, Triton", "last error"))


def test_a_nan_fails_and_keeps_the_json_strict(mindiesd, monkeypatch):
    monkeypatch.setattr(accuracy, "find_operator", lambda name: lambda x: x.contiguous() * torch.nan)
    (row,) = mindiesd("check", "fast_gelu", "--device", "cpu", "--dtype", "float32", "--json", code=1)["results"]
    assert (row["status"], row["error"]) == ("failed", None)
    assert "cpu FAILED" in mindiesd("ops")


def test_choosing_operators(mindiesd, tmp_path):
    listing = tmp_path / "operators.txt"
    listing.write_bytes("\ufeffmul_add  # and, not, these\r\n\r\nFast-GELU; 8,\r\n".encode())
    names = ("08", "torch.ops.mindie.adaln_mindie_sd", "mindiesd::muls_add", "--file", listing)
    report = mindiesd("check", *names, "--device", "cpu", "--dtype", "float32", "--json")
    assert [row["operator"] for row in report["results"]] == ["rms_norm", "adaln", "muls_add", "mul_add", "fast_gelu"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rmsnorm"], "Did you mean rms_norm"),
        (["rain"], "Did you mean rainfusionattention"),
        (["zzz"], "Choose from rainfusionattention,"),
        (["0"], f"numbered from 1 to {len(RECORDS)}"),
        (["--file", "missing.txt"], "cannot read missing.txt"),
        (["--file", os.devnull], "no operator is named"),
        (["--device", "gpu"], "there is no device 'gpu'"),
        (["--device", "cpu:7"], "there is no cpu:7"),
        (["--dtype", "float64"], "there is no dtype"),
        (["rope", "--sample", "paked"], "Did you mean packed"),
    ],
)
def test_bad_usage(arguments, message, mindiesd):
    assert message in mindiesd("check", *arguments, code=2)


def test_a_missing_device_says_why(mindiesd):
    output = mindiesd("check", "--device", "npu:999", code=2)
    assert output.startswith(("error: npu is unavailable: torch_npu", "error: there is no npu:999"))


def test_ops_shows_the_latest_results(mindiesd, tmp_path):
    assert [row["latest"] for row in mindiesd("ops", "--json")] == [{}] * len(RECORDS)
    checked = mindiesd("check", "8", "--device", "cpu", "--json")["results"]
    row = mindiesd("ops", "--json")[7]
    assert (row["number"], row["name"], row["npu"], row["cuda"]) == (8, "rms_norm", "aclnnRmsNorm", "Triton")
    assert row["latest"] == {"cpu": {"failed": False, "errors": {each["dtype"]: each["error"] for each in checked}}}
    assert f"cpu {checked[2]['error']:.1e} bfloat16" in mindiesd("ops")
    (path,) = tmp_path.glob("cache/*/*.json")
    path.write_text("{")
    assert "cannot read" in mindiesd("ops")


def test_an_unwritable_cache_costs_only_the_memory(mindiesd, monkeypatch):
    monkeypatch.setenv("MINDIESD_CACHE_DIR", os.devnull)
    assert "not kept" in mindiesd("check", "muls_add", "--device", "cpu")


def test_the_report_of_a_failed_launch_on_the_stand_in(stand_in_folder):
    """After it torch_npu launches nothing, which must not be blamed on the later operators."""
    code = """
        from mindiesd.cli import app
        from tests import cann
        import torch
        torch.ones(1).to("npu")
        cann.Controls().fail("launch")
        app(["check", "rms_norm", "rope", "--device", "npu", "--dtype", "float16"])
    """
    result = run_python(code, env=cann.environment(stand_in_folder, TASK_QUEUE_ENABLE="1"), cwd=ROOT, check=False)
    assert result.returncode == 1, result.stderr
    for part in (
        *("device: Ascend910B3", "torch_npu: 2.13", "CANN: ", "driver: ", "TASK_QUEUE_ENABLE: 1"),
        f"aclnnRmsNorm: {stand_in_folder}",
        "reproduce: mindiesd check rms_norm --device npu --dtype float16 --sample weighted",
        "Check the rest with: mindiesd check rope --device npu",
        "Samples that failed: 1.",
    ):
        assert part in result.stdout
