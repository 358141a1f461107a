"""The kernels that this machine cannot run as shipped, and all of them under a sanitizer."""

import itertools
import os
import platform
import subprocess

import pytest
import torch

from mindiesd._native.loader import native
from mindiesd.testing.accuracy import assert_accurate
from mindiesd.testing.attention import RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import Draw
from mindiesd.testing.rotary import rotate

from ..helpers import DTYPES, ROOT, check_against_reference, run

AVX512 = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]
SHAPES = [(130, 261, 128, None), (5, 1, 1, None), (33, 129, 255, -0.1), (64, 7, 42, 0.0), (17, 300, 64, 1e6)]
BACKWARD_SHAPES = [(130, 131, 16, None), (5, 1, 1, None), (33, 19, 255, -0.1), (17, 7, 42, 500.0)]


def run_harness(command, settings, *inputs):
    stdin = b"".join(x.view(torch.uint8).numpy().tobytes() for x in inputs)
    environment = {"ASAN_OPTIONS": "detect_leaks=0", "PATH": os.environ["PATH"]}
    result = subprocess.run(
        [*command, *map(str, settings)], input=stdin, stdout=subprocess.PIPE, env=environment, check=True
    )
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.uint8)


def check_attention(command, dtype):
    def call(query, key, value, scale, **_):
        settings = ("attention", DTYPES.index(dtype), len(query), len(key), query.shape[2], scale)
        data = run_harness(command, settings, query, key, value)
        lse, out = data[: 4 * len(query)], data[4 * len(query) :]
        return out.view(dtype).view(query.shape), lse.view(torch.float32)[:, None]

    for queries, keys, size, scale in SHAPES:
        case = AttentionCase((queries,), (keys,), heads=1, kv_heads=1, head_size=size, density=1, scale=scale)
        check_against_reference(RAINFUSION, case.with_tables(dtype), "cpu", call)


def check_backward(command, dtype):
    for queries, keys, size, scale in BACKWARD_SHAPES:
        case = AttentionCase((queries,), (keys,), heads=1, kv_heads=1, head_size=size, density=1, scale=scale)
        arguments, draw = case.with_tables(dtype), Draw(dtype)
        qkv = [arguments[name] for name in ("query", "key", "value")]
        grad_lse, grad_out = draw(queries, 1, dtype=torch.float32), draw(queries, 1, size).flip(0)
        settings = ("backward", DTYPES.index(dtype), queries, keys, size, arguments["scale"])
        ours = run_harness(command, settings, *qkv, grad_lse, grad_out).view(dtype).view(-1, 1, size)
        references = []
        for precision in (torch.float64, dtype):
            leaves = [x.to(precision, copy=True).requires_grad_() for x in qkv]
            given = arguments | dict(zip(("query", "key", "value"), leaves, strict=True))
            references.append(torch.autograd.grad(RAINFUSION.reference(given, precision), leaves, (grad_out, grad_lse)))
        for found in zip(ours.split([queries, keys, keys]), *references, strict=True):
            assert_accurate(*found)


def check_layers(command, dtype):
    for width, mode in itertools.product((6, 128, 302), (0, 1)):
        x, table = Draw(dtype)(5, width), Draw(torch.float32)(width)
        out = run_harness(command, ("rows", DTYPES.index(dtype), 5, width, mode), x, table).view(dtype).view(x.shape)
        exact, plain = (
            rotate(torch.nn.functional.layer_norm(x.to(t), [width], t), t, t, mode) for t in (table.double(), table)
        )
        assert_accurate(out, exact, plain.to(dtype))


def check_harness(*command):
    for dtype in DTYPES:
        check_attention(command, dtype)
        check_backward(command, dtype)
        check_layers(command, dtype)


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
    options = ["-std=c++20", "-O0", "-fsanitize=address", f"-I{ROOT / 'csrc'}", *flags]
    run("g++", *options, ROOT / "tests/cpu/harness.cpp", "-o", tmp_path / "harness")
    check_harness(tmp_path / "harness")
