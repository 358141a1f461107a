"""Makes Triton's interpreter round as a GPU does, and spares it the work that takes half of its time."""

import os
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest
import torch


def patch_the_language_once(interpreter):
    """Triton does it again at each call inside a kernel, and undoes it for a compiler that never runs here."""
    patch, modules = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def type_tuples_on_demand(core):
    """Each value's shape is a tuple, whose type is costly and seldom read."""
    initialise = core.tuple.__init__

    def initialise_lazily(self, args, type=None):
        self.values = list(args)
        if type is not None:
            initialise(self, self.values, type)

    core.tuple.__init__ = initialise_lazily
    core.tuple.type = cached_property(lambda self: core._type_for_tuple_values(self.values))
    core.tuple.type.__set_name__(core.tuple, "type")


def convert_float(data, source, target, rounding):
    """The interpreter's own conversion cuts digits off bfloat16, and rounds FP8 wrongly."""
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8e4nv": torch.float8_e4m3fn}
    x = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(dtypes[source.name]).to(dtypes[target.name])
    return x.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(np.shape(data))


def multiply_in_tf32(interpreter):
    """Tensor cores drop the last 13 bits of each float32 factor, and the interpreter keeps them."""
    multiply = interpreter.InterpreterBuilder.create_dot

    def truncated(x):
        return interpreter.TensorHandle((x.data.view(np.int32) & -(2**13)).view(np.float32), x.dtype)

    def create_dot(self, a, b, total, precision, *rest):
        if a.data.dtype == np.float32 and precision.name == "TF32":
            a, b = truncated(a), truncated(b)
        return multiply(self, a, b, total, precision, *rest)

    interpreter.InterpreterBuilder.create_dot = create_dot


@pytest.fixture(scope="session", autouse=os.environ.get("TRITON_INTERPRET") == "1")
def quick_interpreter():
    from triton.language import core
    from triton.runtime import interpreter

    patch_the_language_once(interpreter)
    type_tuples_on_demand(core)
    multiply_in_tf32(interpreter)
    interpreter._convert_float = convert_float
    # It repeats all integer arithmetic in 64 bits, for assertions that only its debug mode evaluates.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
