"""The schema of a plan's file. Version 1 lacks the last three settings, and the layers' sizes."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from typing_extensions import NotRequired, TypedDict

FORMAT, VERSION = "mindiesd plan", 2

_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=0)]
_Error = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Steps(TypedDict, total=False):
    share: _Share
    count: _Count


class _Model(TypedDict):
    name: str
    kind: str
    depth: _Count
    width: _Count


def _in_order(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] > ends[1]:
        raise ValueError("should be the fewest tokens and then the most")
    return ends


_Tokens = Annotated[int, Field(ge=0, le=2**53)]


class _Sizes(TypedDict):
    queries: Annotated[tuple[_Tokens, _Tokens], AfterValidator(_in_order)]
    keys: Annotated[tuple[_Tokens, _Tokens], AfterValidator(_in_order)]


class _Layer(TypedDict):
    name: str
    sparsity: Annotated[tuple[_Share | None, ...], Field(min_length=1)]
    error: _Error
    sizes: NotRequired[_Sizes | None]


def _one_of_them(steps: Any) -> Any:
    if len(steps) != 1:
        raise ValueError('should have either "share" or "count"')
    return steps


def _each_once(layers: list[Any]) -> list[Any]:
    name, count = Counter(layer["name"] for layer in layers).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{name!r} appears twice")
    return layers


class PlanFile(TypedDict):
    format: Literal["mindiesd plan"]
    version: Annotated[int, Field(ge=1, le=VERSION)]
    max_error: _Error
    saved: _Share
    models: Annotated[list[_Model], Field(min_length=1)]
    layers: Annotated[list[_Layer], Field(min_length=1), AfterValidator(_each_once)]
    method: str
    block_size: int
    min_tokens: int
    dense_layers: list[Any]
    dense_steps: Annotated[list[Annotated[_Steps, AfterValidator(_one_of_them)]], Field(min_length=2, max_length=2)]
    compensate: NotRequired[bool]
    precision: NotRequired[str]
    order_lifetime: NotRequired[int]
