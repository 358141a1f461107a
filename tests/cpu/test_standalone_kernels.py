"""The kernels that this machine cannot run as shipped, and all of them under a sanitizer."""

import platform
import subprocess

import pytest
import torch

from mindiesd._native.loader import native
from mindiesd.testing.attention import RAINFUSION
from mindiesd.testing.attention_case import AttentionCase

from ..helpers import DTYPES, ROOT, check_against_reference, run

AVX512 = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]
SHAPES = [(130, 261, 128, None), (5, 1, 1, None), (33, 129, 255, -0.1), (64, 7, 42, 0.0), (17, 300, 64, 1e6)]


def check_harness(*command):
    for dtype_index, dtype in enumerate(DTYPES):
        for queries, keys, size, scale in SHAPES:
            case = AttentionCase((queries,), (keys,), heads=1, kv_heads=1, head_size=size, density=1, scale=scale)

            def call(query, key, value, scale, settings=(dtype_index, queries, keys, size), **_):
                stdin = b"".join(x.view(torch.uint8).numpy().tobytes() for x in (query, key, value))
                words = [*command, *map(str, settings), str(scale)]
                environment = {"ASAN_OPTIONS": "detect_leaks=0", "PATH": "/usr/bin:/bin"}
                stdout = subprocess.run(words, input=stdin, stdout=subprocess.PIPE, env=environment, check=True).stdout
                data = torch.frombuffer(bytearray(stdout), dtype=torch.uint8)
                lse, out = data[: 4 * len(query)], data[4 * len(query) :]
                return out.view(query.dtype).view(query.shape), lse.view(torch.float32)[:, None]

            check_against_reference(RAINFUSION, case.with_tables(dtype), "cpu", call)


def test_the_other_architecture_under_qemu(tmp_path):
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    toolchain = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={other}"]
    run("cmake", "-S", ROOT / "tests/cpu", "-B", tmp_path, *toolchain, f"-DCMAKE_CXX_COMPILER={other}-linux-gnu-g++")
    run("cmake", "--build", tmp_path, "--parallel", "2")
    check_harness(f"qemu-{other}", tmp_path / "harness")


@pytest.mark.parametrize(
    "flags",
    [[], [*AVX512, "-DMINDIESD_BF16_DOT"], [*AVX512, "-DMINDIESD_MATRIX_UNIT"]],
    ids=["baseline", "emulated_avx512_bf16", "emulated_matrix_unit"],
)
def test_under_the_address_sanitizer(flags, tmp_path):
    if flags and "avx512" not in native.facts.instruction_sets():
        pytest.skip("this CPU has no AVX-512")
    options = ["-std=c++20", "-O1", "-fsanitize=address", f"-I{ROOT / 'csrc'}", *flags]
    run("g++", *options, ROOT / "tests/cpu/harness.cpp", "-o", tmp_path / "harness")
    check_harness(tmp_path / "harness")
