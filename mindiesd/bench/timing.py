"""Runs a race: warmed up, synchronised and interleaved, beside the device's ceiling."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._native.loader import native
from .._torch import tree_leaves
from .race import DeviceDraw, Race, Run, Setting

OURS = "mindiesd"
_BURST_SECONDS = 0.05  # short calls are repeated for this long, so that neither clock nor launch latency counts
_AGREEMENT = 0.05  # relative RMS error. This is to catch a race between different jobs; `check` is the strict test.


@dataclass
class Timing:
    seconds: float
    spread: float  # the range of the rounds, over their median
    peers: dict[str, float]  # seconds, like `variants`
    variants: dict[str, float]
    speed_up: float | None  # over the fastest peer
    rate: float | None = None
    unit: str | None = None
    share: float | None = None  # of the ceiling's rate
    errors: dict[str, float] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def reuse_freed_memory() -> None:
    """Otherwise glibc gives some candidates fresh pages and others not, and the page faults decide the race."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def _wall_clock(device: torch.device, run: Run, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def _ceilings(race: Race, setting: Setting) -> tuple[dict[str, Run], float]:
    """A large matmul or a plain copy, and the work that it does."""
    on_cpu = setting.device.type == "cpu"
    if race.flops:
        size, runs = 128 if setting.quick else 2048 if on_cpu else 8192, {}
        # A CPU without 16-bit instructions multiplies fastest in float32, and with AVX2 takes minutes in 16 bits.
        has_own_dtype = not on_cpu or native.facts.instruction_set() not in ("avx2", "sse2")
        for dtype in {setting.dtype if has_own_dtype else torch.float32, torch.float32 if on_cpu else setting.dtype}:
            a, b, out = DeviceDraw(setting)(3, size, size, dtype=dtype)
            runs[f"ceiling#{dtype}"] = partial(torch.mm, a, b, out=out)
        return dict(runs), 2 * size**3
    if race.traffic:
        source, target = DeviceDraw(setting)(2, int(race.traffic) // 8, dtype=torch.float32)
        return {"ceiling": partial(target.copy_, source)}, 2 * source.nbytes
    return {}, 0


def _check_agreement(name: str, ours: object, theirs: object) -> None:
    for mine, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=False):
        if isinstance(other, Tensor):
            error = ((mine.float() - other).norm() / other.float().norm()).item()
            if not error <= _AGREEMENT:
                raise AssertionError(f"the result differs from that of {name}: relative error {error:.3g}")


def _warm_up(race: Race) -> tuple[dict[str, Run], list[str]]:
    """Returns the other candidates that run here, and why the rest do not."""
    expected, working, notes = race.ours(), {}, []
    for name, run in (race.peers | race.alternatives | race.variants).items():
        try:
            result = run()
        except Exception as error:
            if name in race.variants:
                raise
            notes.append(
                f"{name} does not run here: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            )
            continue
        if name in race.peers:
            _check_agreement(name, expected, result)
        working[name] = run
    return working, notes


def _best(medians: dict[str, float], names: Iterable[str]) -> dict[str, float]:
    best: dict[str, float] = {}
    for name in filter(medians.__contains__, names):
        candidate = name.partition("#")[0]
        best[candidate] = min(medians[name], best.get(candidate, medians[name]))
    return best


def time_race(race: Race, setting: Setting, rounds: int) -> Timing:
    others, notes = _warm_up(race)
    ceilings, ceiling_work = _ceilings(race, setting)
    clocks: dict[str, Callable[[], float]] = {}
    for name, run in {OURS: race.ours, **others, **ceilings}.items():
        once = _wall_clock(setting.device, run, 1)
        if once < _BURST_SECONDS:  # the first call may have paid for something
            once = _wall_clock(setting.device, run, 1)
        calls = 1 if setting.quick else max(1, round(_BURST_SECONDS / once))
        clocks[name] = partial(race.clock, run) if race.clock else partial(_wall_clock, setting.device, run, calls)
    # In turn, so that a noisy neighbour or a hot chip slows all alike; and each round starts with another.
    samples: dict[str, list[float]] = {name: [] for name in clocks}
    for turn in range(rounds):
        for name in (list(clocks) * 2)[turn % len(clocks) :][: len(clocks)]:
            samples[name].append(clocks[name]())
    medians = {name: statistics.median(times) for name, times in samples.items()}
    seconds, peers = medians[OURS], _best(medians, race.peers | race.alternatives)
    timing = Timing(
        seconds,
        (max(samples[OURS]) - min(samples[OURS])) / seconds,
        peers,
        _best(medians, race.variants),
        min(peers.values()) / seconds if peers else None,
        errors=race.errors,
        facts=race.facts,
        notes=notes,
    )
    if ceilings:
        rate = (race.flops or race.traffic) / seconds
        timing.rate, timing.unit = (rate / 1e12, "TFLOP/s") if race.flops else (rate / 1e9, "GB/s")
        timing.share = rate / (ceiling_work / _best(medians, ceilings)["ceiling"])
    return timing
