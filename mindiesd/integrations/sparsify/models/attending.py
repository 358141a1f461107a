"""Takes a kernel's call, as a host has caught it, to a sparse layer, and brings the result back."""

import dataclasses
from typing import Any, NamedTuple

from ..hosts.host import Reading
from ..hosts.intercept import KernelCall
from ..layer import Context, SparseLayer
from ..layout import ANY, Layout


class _Untouched(NamedTuple):
    result: Any


def attend(layer: SparseLayer, kernel: KernelCall, reading: Reading, context: Context, joined_text: int) -> Any:
    """`joined_text` counts tokens that the module itself has put at one end of the keys."""
    call, layout = reading.call, context.layout
    if joined_text and not (layout and any(layout.text_in_keys(call.query.shape[2], call.key.shape[2]))):
        context = dataclasses.replace(context, layout=Layout(ANY, call.key.shape[2] - joined_text, ANY))
    out = layer(call, context, lambda: _Untouched(kernel.original()))
    return out.result if isinstance(out, _Untouched) else with_others(reading.restore(out), reading)


def with_others(first: Any, reading: Reading) -> Any:
    return (first, *[None] * reading.others) if reading.others else first
