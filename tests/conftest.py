"""Tests that take `device` run on the CPU and on every accelerator that this process sees.

The stand-in for CANN must be on the loader's path from the start, so tests/npu/test_stand_in_runs.py runs the tests
marked `npu` again in child processes.
"""

import gc
import os
import sys

import mindiesd._native.loader

# isort: split
import hypothesis
import pytest
import torch
from filelock import FileLock

from mindiesd.bench.timing import reuse_freed_memory

from . import cann

# Children that import torch first must survive a torch_npu that has no CANN.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
# Inductor's vector code is not ours to test, and probing for it and compiling it take long.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
reuse_freed_memory()  # page faults would take half of the references' time
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

HAS_NPU = mindiesd._native.loader.native.npu_problem is None and torch.npu.is_available()
PRESENT = {"cpu": True, "cuda": torch.cuda.is_available(), "npu": HAS_NPU}

if mindiesd._native.loader.native.npu_problem:
    sys.modules["torch_npu"] = None  # diffusers imports it whenever it is installed, which fails without CANN

if cann.in_use():
    from .cann import host_aten

    assert HAS_NPU, mindiesd._native.loader.native.npu_problem
    host_aten.install()


def pytest_configure(config):
    for name in PRESENT:
        config.addinivalue_line("markers", f"{name}: runs on that device")
    config.addinivalue_line("markers", "stand_in: looks inside the stand-in for CANN")
    config.addinivalue_line("markers", "ascend950: needs the stand-in to be a 950")
    config.addinivalue_line("markers", "interpreted: runs CUDA kernels in Triton's interpreter")
    config.addinivalue_line("markers", "session: runs other tests in a child process")
    config.addinivalue_line("markers", "last: leaves its process unfit for other tests")
    config.addinivalue_line("markers", "packaging: installs or rebuilds the package, which is slow")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = [pytest.param(name, marks=getattr(pytest.mark, name)) for name, found in PRESENT.items() if found]
        metafunc.parametrize("device", devices)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_for_a_child(item):
        here = {"npu": HAS_NPU, "stand_in": cann.in_use(), "ascend950": cann.is_950()}
        here["interpreted"] = os.environ.get("TRITON_INTERPRET") == "1"
        return any(item.get_closest_marker(name) and not possible for name, possible in here.items())

    config.hook.pytest_deselected(items=[item for item in items if is_for_a_child(item)])
    items[:] = [item for item in items if not is_for_a_child(item)]
    # Whole child sessions and builds go first, so that none is left running alone at the end.
    items.sort(key=lambda item: not (item.get_closest_marker("packaging") or item.get_closest_marker("session")))
    items.sort(key=lambda item: bool(item.get_closest_marker("last")))
    for item in items:
        if item.get_closest_marker("packaging"):
            item.add_marker(pytest.mark.xdist_group("packaging"))  # they share one install
        if item.get_closest_marker("cuda") and not PRESENT["cuda"]:
            item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # the imported modules stay, so no later collection needs to visit them


@pytest.fixture(scope="session")
def stand_in_folder(tmp_path_factory):
    """Built once for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cann"
    with FileLock(folder.with_suffix(".lock")):
        if not all((folder / f"lib{name}.so").exists() for name in cann.LIBRARIES):
            cann.build(folder, "-O2", "-fvect-cost-model=dynamic")
    return folder
