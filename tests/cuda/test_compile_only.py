"""The GPU kernels compile for the architectures we claim, with or without a GPU."""

import re
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from mindiesd._cuda import steps as cuda_steps
from mindiesd._cuda import support
from mindiesd._native.builder import find_nvcc
from mindiesd.testing.attention_case import AttentionCase

from ..helpers import ROOT, run
from .test_interpreted import as_on_cuda

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 have less than sm_80, and use its tiles


both = pytest.mark.parametrize("compiled", [80, 90], indirect=True)


@pytest.fixture
def compiled(request, monkeypatch):
    """Turns each launch into a compilation, and collects the results."""
    target, kernels = GPUTarget("cuda", request.param, 32), []
    backend = make_backend(target)

    def compile_instead(kernel, *args, grid, warmup, **options):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **options)
        parsed, *source = kernel._pack_args(backend, options, *bound)
        kernels.append(triton.compile(ASTSource(kernel, *source), target, parsed.__dict__))
        assert kernels[-1].metadata.shared <= SHARED_MEMORY[request.param]

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    monkeypatch.setattr(support, "architecture", lambda device: f"sm_{request.param}")
    monkeypatch.setenv("MINDIESD_CUDA_KERNEL", "triton")
    return kernels


# The largest heads have the same tiles on both, and sm_80 has less shared memory.
HEADS = [(80, torch.bfloat16, 128), (90, torch.bfloat16, 128), (80, torch.float32, 256)]


@pytest.mark.parametrize(
    ("compiled", "dtype", "size"), [*HEADS, (90, torch.float16, 256)], ids=str, indirect=["compiled"]
)
def test_triton_attention(dtype, size, compiled):
    as_on_cuda("mindiesd::rainfusionattention")(**AttentionCase(head_size=size).with_tables(dtype))
    _, kernel = compiled
    assert dtype == torch.float32 or "mma" in kernel.asm["ptx"]


@both
def test_triton_rainfusion_steps(compiled):
    order, protected = torch.arange(256), torch.zeros(2, dtype=torch.bool)
    _, pooled = cuda_steps.reorder_and_pool(torch.zeros(1, 2, 256, 128).bfloat16(), order, order, 128)
    cuda_steps.best_blocks(pooled, pooled, protected, protected, 1.0, 1)
    assert [bool(kernel.asm["cubin"]) for kernel in compiled] == [True, True]


@pytest.mark.parametrize(("compiled", "dtype", "size"), HEADS, ids=str, indirect=["compiled"])
def test_triton_compensation(dtype, size, compiled):
    x, kept = torch.zeros(1, 2, 256, size, dtype=dtype), torch.zeros(1, 2, 2, 2, dtype=torch.bool)
    *pooled, _ = cuda_steps.pool_groups(x, x, 128, 32)
    cuda_steps.merge_means(
        x, torch.zeros(1, 2, 256), x, kept, *pooled, torch.zeros(1, 2, 8), x[:, :, :size], 128, 32, 1.0
    )
    assert len(compiled) == 2
    assert dtype == torch.float32 or "mma" in compiled[1].asm["ptx"]


@both
def test_triton_clustering(compiled):
    x, metric = torch.zeros(1, 1, 2048, 128).bfloat16(), torch.zeros(1, 1, 128, 128)
    cuda_steps.cluster_tokens(x, torch.arange(2048), metric, 1024, 1024)
    cuda_steps.summarise_groups(x, x, metric, 2048, 128, 32, 1.0)
    assert ["mma" in kernel.asm["ptx"] for kernel in compiled] == [False, True]


@pytest.mark.skipif(find_nvcc() is None, reason="no CUDA toolkit")
def test_the_hopper_kernel_neither_spills_nor_serialises(tmp_path):
    source, includes = ROOT / "csrc/cuda", f"-I{ROOT / 'csrc'}"
    flags = ["-std=c++17", "-O3", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "--Werror=all-warnings"]
    flags.append("-Xcompiler=-Wall,-Wextra,-Werror")
    report = run(find_nvcc(), *flags, includes, "-c", source / "hopper/launch.cu", "-o", tmp_path / "launch.o").stderr
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(frames) >= 6
    assert set(frames) == {("0", "0", "0")}
    assert "Performance Loss" not in report
    toolkit = re.search(r'INCLUDES="-I([^"]+)"', run(find_nvcc(), "--dryrun", source / "hopper/launch.cu").stderr)[1]
    system = [f"-isystem{path}" for path in (Path(torch.__file__).parent / "include", toolkit)]
    flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    run("g++", *flags, includes, *system, source / "hopper/binding.cpp")


@both
def test_triton_layers(compiled):
    x, table, row = torch.zeros(1, 3, 5120).bfloat16(), torch.zeros(1, 1, 5120), torch.zeros(5120)
    as_on_cuda("mindiesd::adaln_v2")(x=x, scale=table, shift=table, weight=row, bias=row)
    as_on_cuda("mindiesd::fast_gelu")(x=x)
    for mode in (0, 1):
        as_on_cuda("mindiesd::rope")(query=x[..., :96], key=table[..., :96], value=table[..., :96], mode=mode)
    assert ["ld.global.v4" in kernel.asm["ptx"] for kernel in compiled] == [True] * 4
