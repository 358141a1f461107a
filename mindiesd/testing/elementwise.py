"""The records of the gated residuals and the fast GELU."""

import torch

from .. import ops
from .record import ROW_KERNELS, Draw, Implementation, Record, Workload, sample, widened, with_arguments, with_edit

F32 = torch.float32


def _gated(name: str, a: str, b: str, c: str, summary: str) -> Record:
    return Record(
        name,
        (f"mindiesd::{name}",),
        widened(lambda given: (given[a] + given[b] * given[c],)),
        (
            sample("gate", lambda d: {a: d(2, 5, 72), b: d(2, 5, 72), c: d(2, 1, 72)}),
            sample(
                "float32_gate_per_token",
                lambda d: {a: d(2, 5, 33), b: d(5, 2, 33).transpose(0, 1), c: d(1, 5, 33, dtype=F32)},
            ),
            sample("float32_branch", lambda d: {a: d(3, 1100), b: d(3, 1100, dtype=F32), c: d(1, 1100)}),
            sample("bfloat16_branch", lambda d: {a: d(3, 40), b: d(3, 40, dtype=torch.bfloat16), c: d(3, 1)}),
            sample("empty", lambda d: {a: d(2, 0, 8), b: d(2, 0, 8), c: d(2, 1, 8)}),
        ),
        (
            with_edit("branch", f"{b} must have {a}'s shape", lambda x: x[:1], b),
            with_edit("gate_rank", f"{c} must have the rank of {a}", lambda x: x[:, 0], c),
            with_edit("gate_width", f"{c} must have the rank of {a}", lambda x: x[..., :7], c),
        ),
        getattr(ops, name),
        summary,
        "ATen's `addcmul`",
        ROW_KERNELS,
        Workload(
            lambda d, n: {a: d(1, n.tokens, n.width), b: d(1, n.tokens, n.width), c: d(1, 1, n.width, dtype=F32)},
            lambda x, y, gate: torch.addcmul(x, y, gate).to(x.dtype),
        ),
    )


RECORDS = (
    _gated("mul_add", "a", "b", "c", "`a + b * c`"),
    _gated("residual_gate_add", "x", "y", "gate", "`x + y * gate`"),
    Record(
        "muls_add",
        ("mindiesd::muls_add",),
        widened(lambda a: (a["x"] * a["scale"] + a["y"],)),
        (
            sample("plain", lambda d: {"x": d(5, 8).T, "y": d(5, 8).T, "scale": 0.375}),
            sample("scale_overflows_float16", lambda d: {"x": d(3, 40) / 1000, "y": d(3, 40), "scale": 8e4}),
            sample(
                "scale_near_1",
                lambda d: {"x": d(1, 1).expand(3, 9), "y": -Draw(d.dtype)(1, 1).expand(3, 9), "scale": 1 + 2**-12},
            ),
            sample("scalar", lambda d: {"x": d(), "y": d(), "scale": -3.0}),
        ),
        (
            with_edit("shape", "y must have x's shape", lambda x: x[:1], "y"),
            with_arguments("scale", "scale must fit in float32", scale=1e39),
        ),
        ops.muls_add,
        "`x * scale + y`",
        "ATen",
        Implementation("mul_add", "mul_add", "recomputed"),
        Workload(
            lambda d, n: {"x": d(n.tokens, n.width), "y": d(n.tokens, n.width), "scale": 0.375},
            lambda x, y, scale: x * scale + y,
        ),
    ),
    Record(
        "fast_gelu",
        ("mindiesd::fast_gelu",),
        widened(lambda a: (a["x"] * torch.sigmoid(1.702 * a["x"]),)),
        (
            sample("plain", lambda d: {"x": d(2, 5, 72) * 3}),
            sample("saturated", lambda d: {"x": d(40, 3).T * 200}),
            sample("scalar", lambda d: {"x": d()}),
            sample("empty", lambda d: {"x": d(4, 0)}),
        ),
        (with_edit("dtype", "x must be float32, float16 or bfloat16", lambda x: x.long(), "x"),),
        ops.fast_gelu,
        "`x * sigmoid(1.702 * x)`",
        "`aclnnFastGelu`",
        ROW_KERNELS,
        Workload(lambda d, n: {"x": d(1, n.tokens, n.width)}, lambda x: x * torch.sigmoid(1.702 * x)),
    ),
)
