"""EXEC_NPU_CMD must not compile with arguments that the C prototype does not take."""

from pathlib import Path

import torch

from .. import cann
from ..helpers import ROOT, run

ARGUMENTS = 't, t, t, t, t, a, nullptr, a, a, nullptr, "TND", "TND", n, n, 1.0, n, n, t, nullptr'
CALLS = {
    ARGUMENTS: None,
    ARGUMENTS.replace("n, 1.0", "0, 1.0"): "a number must have the prototype's exact type",
    ARGUMENTS.replace('"TND", n', "n, n"): "the prototype has no number here",
    ARGUMENTS.replace("t, a, nullptr", "a, t, nullptr"): "cannot convert 'aclIntArray*' to 'const aclTensor*'",
    ARGUMENTS.removesuffix(", nullptr"): "wrong number of arguments",
}


def test_wrong_arguments_do_not_compile():
    lines = [
        f"void f{i}(at::Tensor t, at::IntArrayRef a, int64_t n) {{ EXEC_NPU_CMD(aclnnRainFusionAttention, {call}); }}"
        for i, call in enumerate(CALLS)
    ]
    acl = cann.torch_npu_folder() / "include/third_party/acl/inc"
    includes = [f"-I{path}" for path in (ROOT / "csrc", Path(torch.__file__).parent / "include", acl)]
    source = "\n".join(['#include "npu/exec.h"', *lines])
    command = ["env", "LC_ALL=C", "g++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    errors = run(*command, input=source, check=False).stderr
    for line, message in enumerate(CALLS.values(), start=2):
        assert (f"<stdin>:{line}:" in errors) == (message is not None)
        assert (message or "") in errors
