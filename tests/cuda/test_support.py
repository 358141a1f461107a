"""What happens around a launch, on imagined GPUs and versions of Triton."""

import importlib
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from triton.runtime.jit import JITFunction

from mindiesd._cuda import kernels, support

from . import workloads
from .imagined_gpu import launches_on


def launch_twice(target):
    """Returns the launches, the second one's input, and how many went through Triton's public launcher."""
    first, second = torch.zeros(2, 5, 16)
    spy = patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run)
    with launches_on(target) as launches, spy as public:
        for x in (first, second):
            workloads.as_on_cuda("mindiesd::fast_gelu")(x=x)
    return launches, second, public.call_count


def check_a_remembered_launch_equals_tritons_own():
    (own, remembered), x, public = launch_twice("sm_80")
    assert public == 1
    assert (remembered.binary, remembered.grid) == (own.binary, own.grid)
    assert remembered.arguments[0].data_ptr() == x.data_ptr()
    described = [[a.shape if torch.is_tensor(a) else a for a in launch.arguments] for launch in (own, remembered)]
    assert described[0] == described[1]


def test_a_remembered_launch_equals_tritons_own():
    check_a_remembered_launch_equals_tritons_own()


@pytest.mark.parametrize(("target", "version"), [("sm_80", (3, 99)), ("gfx942", support.triton_version())])
def test_elsewhere_every_launch_is_public(target, version, monkeypatch):
    monkeypatch.setattr(support, "triton_version", lambda: version)
    assert launch_twice(target)[2] == 2


@pytest.mark.parametrize("workload", [x for x in workloads.NAMES if "8bit" not in x])  # those have plain forms
def test_a_gpu_before_ampere_is_refused(workload, monkeypatch):
    monkeypatch.setattr(support, "architecture", lambda device: "sm_75")
    with pytest.raises(RuntimeError, match=r"needs an Ampere GPU \(sm_80\) or later, and this GPU is sm_75"):
        getattr(workloads, workload)(torch.float16, 16, 128)


@pytest.mark.parametrize(
    ("target", "release", "is_refused"),
    [("sm_120", (3, 3, 0), True), ("sm_120", (3, 3, 1), False), ("sm_100", (3, 3, 0), False)],
)
def test_a_triton_that_does_not_know_the_gpu_is_refused(target, release, is_refused, monkeypatch):
    monkeypatch.setattr(support, "architecture", lambda device: target)
    monkeypatch.setattr(support, "_triton_release", lambda: release)
    with pytest.raises(RuntimeError, match="cannot compile for sm_120") if is_refused else nullcontext():
        support.refuse(support.why_not_triton(torch.device("cuda")))


@pytest.mark.parametrize(
    ("version", "allow_newer", "problem"),
    [
        (None, "1", "Triton is not installed"),
        ((3, 2), "1", "it needs Triton 3.3 to 3.9, and this is 3.2"),
        ((3, 10), "", "and this is 3.10. To try it anyway, set MINDIESD_ALLOW_NEWER_TRITON=1"),
        ((3, 10), "1", None),
    ],
)
def test_a_triton_outside_the_range_is_refused(version, allow_newer, problem, monkeypatch):
    monkeypatch.setattr(support, "triton_version", lambda: version)
    monkeypatch.setenv(support.ALLOW_NEWER, allow_newer)
    with pytest.raises(RuntimeError, match=problem) if problem else nullcontext():
        importlib.reload(kernels)  # as at the first call


@pytest.mark.parametrize(("workload", "launches"), [("gradients", 4), ("gradients_of_means", 3)])
def test_the_backward_pass_reads_nothing_on_the_host(workload, launches):
    """Meta tensors have no values, so whatever would wait for a GPU raises."""
    with patch("mindiesd._cuda.kernels.launch.note_launch") as launch:
        getattr(workloads, workload)(torch.bfloat16, 64, 128, "meta")
    assert launch.call_count == launches
