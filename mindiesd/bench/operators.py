"""An operator's workload beside the same in plain PyTorch, eager and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import fast_layernorm, layernorm_scale_shift, ops, rotary_position_embedding
from .._torch import tree_leaves
from ..testing.record import COMPOSED, ModelSize, Record, find_operator
from .race import Case, DeviceDraw, Race, Run, Setting

_FLUX = ModelSize(4096, 24, 512)
_ON_CPU = {"Wan": ModelSize(8190, 12, 0), "FLUX": _FLUX}  # a quarter of Wan 1.3B's sequence at 480p
_ON_ACCELERATORS = {"Wan": ModelSize(75600, 40, 0), "FLUX": _FLUX}  # Wan 14B at 720p


def _race(record: Record, size: ModelSize, setting: Setting) -> Race:
    assert record.workload is not None
    make, plain, flops = record.workload.make, record.workload.plain, record.workload.flops
    arguments = make(DeviceDraw(setting), size)
    race = Race(
        partial(find_operator(record.operators[-1]), **arguments), {"eager": partial(plain, *arguments.values())}
    )
    if setting.can_compile:
        race.peers["torch.compile"] = partial(torch.compile(plain, dynamic=False), *arguments.values())
    if flops:
        race.flops = flops(arguments)
    else:
        race.traffic = sum(x.nbytes for x in tree_leaves([arguments, race.ours()]) if isinstance(x, Tensor))
    return race


def cases(record: Record, setting: Setting) -> Iterator[Case]:
    sizes = _ON_CPU if setting.device.type == "cpu" else _ON_ACCELERATORS
    for name, size in {"quick": ModelSize(64, 2, 8)}.items() if setting.quick else sizes.items():
        yield Case(name, partial(_race, record, size, setting), name != "Wan" or record.implementation != COMPOSED)


def tiny_cases(setting: Setting) -> Iterator[Case]:
    """What a call through a wrapper costs when there is nothing to compute."""
    draw = DeviceDraw(setting)
    x, table, row = draw(1, 2, 2, 16), draw(2, 16), draw(1, 16)
    tokens, gate, norm = x[0, :1], row[None], torch.nn.LayerNorm(16, device=setting.device)
    calls: dict[str, Run] = {
        "rms_norm": lambda: ops.rms_norm(x),
        "mul_add": lambda: ops.mul_add(tokens, tokens, gate),
        "rotary_position_embedding": lambda: rotary_position_embedding(x, table, table),
        "layernorm_scale_shift": lambda: layernorm_scale_shift(norm, tokens, row, row),
        "fast_layernorm": lambda: fast_layernorm(norm, tokens),
        "norm_rope_concat": lambda: ops.norm_rope_concat(
            x, x, x, rope_sin=table, rope_cos=table, norm_type=3, rope_type=1
        ),
    }
    for name, call in calls.items():
        yield Case(name, partial(Race, call, alternatives={"torch.add": lambda: torch.add(x, x)}))
