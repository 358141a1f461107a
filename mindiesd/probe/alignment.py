"""Lines up the calls of two runs: modules by path, and the operators within each module's call by name."""

import difflib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .dump import Call, Run


@dataclass
class Pair:
    a: Call | None
    b: Call | None
    # The runs took different routes here: a lone operator is expected, and namesakes may be doing different jobs.
    loose: bool = False

    @property
    def call(self) -> Call:
        call = self.a or self.b
        assert call is not None
        return call


def _groups(run: Run, operators: bool) -> dict[Hashable, list[Call]]:
    groups: dict[Hashable, list[Call]] = defaultdict(list)
    for call in run.calls:
        if operators or call.kind == "module":
            groups[call.kind == "module", call.step, call.module, call.repeat, call.backward].append(call)
    return groups


def _match(a: list[Call], b: list[Call], by_shape: bool) -> Iterator[Pair]:
    def signature(call: Call) -> Hashable:
        tensors = (*call.inputs.values(), *call.outputs.values())
        return call.name, *(tuple(each.shape) for each in tensors if by_shape)

    left, right = [signature(call) for call in a], [signature(call) for call in b]
    same = next((i for i, (x, y) in enumerate(zip(left, right, strict=False)) if x != y), min(len(a), len(b)))
    yield from map(Pair, a[:same], b[:same])
    a, b = a[same:], b[same:]
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(None, left[same:], right[same:], False).get_opcodes():
        if tag == "equal":
            yield from map(Pair, a[i:i_end], b[j:j_end])
        else:
            yield from (Pair(call, None) for call in a[i:i_end])
            yield from (Pair(None, call) for call in b[j:j_end])


def _pair_operators(a: list[Call], b: list[Call], other_route: bool, other_dtypes: bool) -> list[Pair]:
    moves = []
    if other_route or other_dtypes:  # casts come and go, and with them views and copies
        moves = [Pair(call, None, True) for call in a if call.kind == "move"]
        moves += [Pair(None, call, True) for call in b if call.kind == "move"]
        a, b = ([call for call in calls if call.kind != "move"] for calls in (a, b))
    pairs = list(_match(a, b, by_shape=other_route))
    if other_route and not len(pairs) == len(a) == len(b):
        pairs = [Pair(pair.a, pair.b, True) for pair in pairs]
    return pairs + moves


def _accelerators(run: Run) -> set[str]:
    return {each.device for call in run.calls for each in call.outputs.values()} - {"cpu", "meta"}


def _dtypes(call: Call) -> set[str]:
    return {each.dtype for each in call.outputs.values()}


def _in_order(pairs: list[Pair]) -> list[Pair]:
    """A's order, with each call that only B has placed just before the next call that both have."""
    places = {id(pair): (float(pair.a.index), 1, 0) for pair in pairs if pair.a}
    following = float("inf")
    for index, pair in sorted(((pair.b.index, pair) for pair in pairs if pair.b), key=lambda item: -item[0]):
        if pair.a:
            following = pair.a.index
        else:
            places[id(pair)] = (following, 0, index)
    return sorted(pairs, key=lambda pair: places[id(pair)])


class Alignment(NamedTuple):
    pairs: list[Pair]  # in the order that their calls returned
    reasons: list[str]  # why some are loose
    overrun: list[Pair]  # what one run did after the other was cut short


def align(a: Run, b: Run, operators: bool) -> Alignment:
    left, right = _groups(a, operators), _groups(b, operators)
    groups = [(left.get(key, []), right.get(key, [])) for key in left | right]
    pairs = [Pair(x[0] if x else None, y[0] if y else None) for x, y in groups if (x or y)[0].kind == "module"]
    other_dtypes = any(_dtypes(pair.a) != _dtypes(pair.b) for pair in pairs if pair.a and pair.b)
    other_device = _accelerators(a) != _accelerators(b)
    other_mode = any(call.inference for call in a.calls) != any(call.inference for call in b.calls)
    for x, y in groups:
        if (x or y)[0].kind != "module":
            pairs += _pair_operators(x, y, other_device or other_mode, other_dtypes)
    pairs = _in_order(pairs)

    # A run that was cut short lacks the calls after that, and the collectives that were then in flight.
    last_shared = max((i for i, pair in enumerate(pairs) if pair.a and pair.b), default=-1)
    kept, overrun = [], []
    for i, pair in enumerate(pairs):
        if not ((a.cut and not pair.a) or (b.cut and not pair.b)) or (
            i < last_shared and pair.call.kind != "collective"
        ):
            kept.append(pair)
        elif not pair.loose and pair.call.kind != "collective":
            overrun.append(pair)
    reasons = {
        "The devices differ, so an operator in only one run is not a difference.": other_device,
        "Only one run used inference_mode, so an operator in only one run is not a difference.": other_mode,
        "The dtypes differ, so casts, copies and views are not lined up.": other_dtypes,
    }
    return Alignment(kept, [reason for reason, applies in reasons.items() if applies and operators], overrun)
