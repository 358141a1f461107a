"""The GPU kernels compile for the architectures and the versions of Triton that we claim, with or without a GPU."""

import itertools
import os
import platform
import re
import sys
from pathlib import Path

import pytest
import torch
import triton
from typer.testing import CliRunner

from mindiesd._cuda import support
from mindiesd._native.builder import find_nvcc
from mindiesd.cli import app

from ..helpers import ROOT, run, run_python
from . import EXHAUSTIVE, workloads
from .imagined_gpu import SHARED_MEMORY, launches_on
from .test_support import check_a_remembered_launch_equals_tritons_own

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ATTENTION = ("attention", "gradients", "means", "gradients_of_means")
# Each of these costs two to five seconds.
USUAL = [
    *((target, "attention", BF16, 128) for target in SHARED_MEMORY),
    ("sm_90", "gradients", BF16, 128),
    ("sm_120", "gradients", BF16, 128),
    ("gfx942", "gradients", FP16, 64),
    ("gfx942", "clustering", FP16, 128),
    ("sm_120", "means", BF16, 128),
    ("sm_86", "gradients_of_means", BF16, 128),
    *(
        ("sm_90", workload, BF16, 128)
        for workload in ("means", "selection", "clustering", "summaries", "gradients_of_means")
    ),
    ("sm_90", "layers", BF16, 128),
    ("sm_90", "clustering", FP16, 128),
    ("sm_90", "means", FP32, 64),
]
OTHERS = [("sm_86", "attention", FP32, 256, 128), ("sm_86", "summaries", BF16, 128, 128)]
# Small tiles compile quickly.
ENDS = [("oldest", "sm_80", 16, 16), ("newest", "sm_90", 16, 16)]
BETWEEN = {"3.7": (3, 7), "3.8": (3, 8)}  # they bring another ptxas than either end
if EXHAUSTIVE:
    USUAL = [
        *itertools.product(SHARED_MEMORY, ATTENTION, (BF16, FP16), (128, 64)),
        *itertools.product(SHARED_MEMORY, ("selection", "layers"), [BF16], [128]),
        *itertools.product(["sm_90"], ("clustering", "summaries"), (BF16, FP16), (128, 64)),
        *itertools.product(["sm_90"], workloads.NAMES, [FP32], (128, 64)),
    ]
    # For each family of tilings, the targets with the least shared memory.
    SHAPES = [(FP16, 256, 128), (BF16, 128, 64), (BF16, 72, 200)]
    OTHERS = [
        *((t, w, *shape) for t in ("sm_86", "sm_90", "sm_100", "gfx942") for w in ATTENTION for shape in SHAPES),
        *itertools.product(("sm_86", "gfx942"), ATTENTION, [FP32], (128, 256), [128]),
        *itertools.product(("sm_86", "sm_120", "gfx942"), ("clustering", "summaries"), [FP32], (64, 128), [128]),
        *itertools.product(SHARED_MEMORY, ("clustering", "summaries"), [BF16], [128], [128]),
    ]
    ENDS += itertools.product(("oldest", "newest"), SHARED_MEMORY, [128], [128])
    ENDS.remove(("oldest", "sm_120", 128, 128))  # we refuse that pair
    ENDS += itertools.product(BETWEEN, ("sm_90", "sm_100"), [128], [128])


def compile_for(target, workload, dtype, size, block):
    """Fails if a kernel does not fit the GPU."""
    with launches_on(target) as launches:
        getattr(workloads, workload)(dtype, size, block)
    assert launches and all(launch.kernel.enable_fp_fusion for launch in launches)
    return launches


def check_no_spill_or_wait(launches):
    assert [(launch.kernel.name, spilled) for launch in launches if (spilled := launch.spilled_bytes())] == []
    for launch in launches:
        if launch.kernel.target.arch == 90:  # a serialised kernel waits after each of the asynchronous products
            code = launch.inspect("-sass")
            assert 2 * code.count("WARPGROUP.DEPBAR") <= code.count("GMMA"), launch.kernel.name


@pytest.mark.parametrize(("target", "workload", "dtype", "size"), USUAL, ids=str)
def test_usual_calls_fit_without_spills(target, workload, dtype, size):
    launches = compile_for(target, workload, dtype, size, 128)
    check_no_spill_or_wait(launches)
    if target != "gfx942" and dtype != FP32 and workload not in ("selection", "clustering"):
        # They use wide loads, or the tensor cores.
        assert re.search(r"LDG\.E\.128" if workload == "layers" else "HMMA|HGMMA", launches[-1].inspect("-sass"))


@pytest.mark.parametrize(("target", "workload", "dtype", "size", "block"), OTHERS, ids=str)
def test_other_calls_fit(target, workload, dtype, size, block):
    compile_for(target, workload, dtype, size, block)


@pytest.mark.parametrize("target", [t for t in SHARED_MEMORY if "sm" in t] if EXHAUSTIVE else ["sm_86", "sm_90"])
def test_the_8_bit_kernels_multiply_in_8_bits(target):
    attention, layer = (compile_for(target, name, BF16, 128, 128) for name in ("attention_8bit", "linear_8bit"))
    check_no_spill_or_wait(attention + layer)
    of_attention, of_layer = (
        set(re.findall(r"\b(?:UTC)?([IHQ])G?MMA\b", launches[-1].inspect("-sass"))) for launches in (attention, layer)
    )
    assert of_attention == ({"I", "Q"} if int(target[3:]) >= 89 else {"I", "H"})  # int8, and FP8 or float16
    assert of_layer == (set() if target == "sm_100" else {"I"})  # there cuBLAS multiplies
    assert [launch.kernel.name for launch in layer if launch.kernel.name != "_round_groups"] == [
        "_round_rows",
        "_multiply",
    ]


@pytest.mark.parametrize(("size", "block"), [(128, 64), *[(72, 128), (256, 128)] * EXHAUSTIVE])
def test_8_bit_attention_of_other_shapes_does_not_spill_on_hopper(size, block):
    check_no_spill_or_wait(compile_for("sm_90", "attention_8bit", BF16, size, block))


def test_no_length_compiles_a_kernel_again(monkeypatch):
    variants, counts = set(), []

    def specialised(value):
        if isinstance(value, tuple):
            return tuple(map(specialised, value))
        return (value == 1, value % 16 == 0) if isinstance(value, int) else None

    def note(kernel, *arguments, grid, warmup, **options):
        pairs = zip(kernel.params, arguments, strict=False)
        key = [specialised(x) for parameter, x in pairs if isinstance(x, tuple) or not parameter.do_not_specialize]
        variants.add((kernel.__name__, *key, *options.items()))

    monkeypatch.setattr(triton.JITFunction, "run", note)
    for tokens in (4096, 4097, 4200, 4096 + 8 * 128, 4608):
        monkeypatch.setattr(workloads, "TOKENS", tokens)
        for workload in (*ATTENTION, "attention_8bit", "linear_8bit", "summaries"):
            getattr(workloads, workload)(BF16, 128, 128)
        counts.append(len(variants))
    assert 9 <= counts[0] == counts[-1]


def test_bench_counts_what_the_docs_say():
    printed = CliRunner().invoke(app, ["bench", "--launches"]).stdout
    assert printed.count("launches") == 8
    assert printed in (ROOT / "docs/performance.md").read_text()


def check_this_triton(target, size, block):
    launched = {launch.kernel.name for w in workloads.NAMES for launch in compile_for(target, w, BF16, size, block)}
    sources = "".join(path.read_text() for path in (ROOT / "mindiesd/_cuda/kernels").glob("*.py"))
    if target in ("sm_80", "sm_86", "gfx942"):
        launched.add("_round_groups")  # it needs FP8
    assert launched == set(re.findall(r"(?<!def )\b_?launch\(\s*(?!kernel)(\w+),", sources))
    check_a_remembered_launch_equals_tritons_own()


@pytest.mark.parametrize(("end", "target", "size", "block"), ENDS, ids=str)
def test_every_kernel_at_an_end_of_tritons_range(end, target, size, block):
    folder = Path(os.environ.get("TEST_TRITON_FOLDER", sys.prefix)) / f"triton-{end}"
    assert folder.exists(), "run `make tritons`"
    oldest = support.OLDEST_TRITON if platform.machine() == "x86_64" else (3, 5)  # the first with wheels for aarch64
    code = f"""
        import sys
        sys.path.insert(0, {str(folder)!r})
        from tests.cuda.test_compile_only import check_this_triton, support
        assert support.triton_version() == {oldest if end == "oldest" else BETWEEN.get(end, support.NEWEST_TRITON)}
        check_this_triton({target!r}, {size}, {block})
    """
    run_python(code, cwd=ROOT)


@pytest.mark.skipif(find_nvcc() is None, reason="no CUDA toolkit")
def test_the_hopper_kernel_neither_spills_nor_serialises(tmp_path):
    source, includes = ROOT / "csrc/cuda", f"-I{ROOT / 'csrc'}"
    flags = ["-std=c++17", "-O3", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "--Werror=all-warnings"]
    flags.append("-Xcompiler=-Wall,-Wextra,-Werror")
    report = run(find_nvcc(), *flags, includes, "-c", source / "hopper/launch.cu", "-o", tmp_path / "launch.o").stderr
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(frames) >= 7
    assert set(frames) == {("0", "0", "0")}
    assert "Performance Loss" not in report
    toolkit = re.search(r'INCLUDES="-I([^"]+)"', run(find_nvcc(), "--dryrun", source / "hopper/launch.cu").stderr)[1]
    system = [f"-isystem{path}" for path in (Path(torch.__file__).parent / "include", toolkit)]
    flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    run("g++", *flags, includes, *system, source / "hopper/binding.cpp")
