"""No test depends on how long anything takes."""

import json
import sys
from pathlib import Path

import pytest
import torch

from mindiesd.bench import SUBJECTS, timing
from mindiesd.bench.race import Case, Race, Setting
from mindiesd.testing import RECORDS

VERSION_1 = Path(__file__).with_name("bench-v1.json")
QUICK = ("--quick", "--rounds", "1", "--dtype", "bfloat16")


@pytest.fixture
def pretend(monkeypatch):
    """Replaces rope's race by one on a clock that the candidates advance. Returns their costs and their calls."""
    costs, calls, now = {"ours": 2.0, "peer#a": 8.0, "peer#b": 6.0, "other": 1.0}, [], [0.0]

    def candidate(name):
        def run():
            calls.append(name)
            now[0] += costs[name]
            return torch.ones(3)

        return run

    def race():
        peers = {name: candidate(name) for name in ("peer#a", "peer#b")} | {"absent": lambda: 1 / 0}
        return Race(candidate("ours"), peers, variants={"other": candidate("other")})

    monkeypatch.setitem(SUBJECTS, "rope", lambda setting: [Case("FLUX", race), Case("slow", race, by_default=False)])
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    return costs, calls


def bench_rope(mindiesd, *arguments, code=0):
    return mindiesd("bench", "rope", "--device", "cpu", "--dtype", "float32", *arguments, code=code)


def test_every_operator_runs_beside_a_peer_and_a_ceiling(mindiesd, device, tmp_path):
    names = ("all", "sparse_attention", "compensation")
    rows = mindiesd("bench", *names, "--device", device, *QUICK, "--plot", tmp_path / "plot.svg", "--json")["results"]
    assert [row["operator"] for row in rows] == [*(record.name for record in RECORDS), *names[1:]]
    assert all(row["speed_up"] > 0 and not row["notes"] for row in rows)
    assert all(row["share"] > 0 for row in rows[:-1])
    assert "dense SDPA" in (tmp_path / "plot.svg").read_text()


def test_the_backward_pass_and_the_training_steps(mindiesd, device):
    alone, *steps = mindiesd("bench", "backward", "--device", device, *QUICK, "--json")["results"]
    assert [row["case"] for row in steps] == ["quick-step-rf_v2-0.8", "quick-step-clustered-0.9"]
    assert all(row["peers"].keys() == {"dense SDPA"} for row in (alone, *steps))
    five_products = 5 * 2 * 640**2 * 128 * alone["facts"]["share kept"]
    assert alone["rate"] * 1e12 * alone["seconds"] == pytest.approx(five_products)


def test_the_other_subjects(mindiesd, tmp_path, monkeypatch):
    """Random activations stand in for the download, and Inductor's code generator is left out."""
    monkeypatch.setattr("mindiesd.bench.accuracy.real_layers", lambda image: [torch.randn(3, 1, 1, 577, 8)])
    monkeypatch.setattr("mindiesd.compilation.MindieSDBackend", lambda: "eager")
    names = ("clustered", "selection", "dense", "accuracy", "wan_block", "flux_block", "tiny_calls")
    output = mindiesd("bench", *names, "--device", "cpu", *QUICK, "--plot", tmp_path / "plot.svg")
    for part in (
        "clustered 0.9",
        "compensated 0.9",
        "with a kept order",
        "bytes per pair",
        "our kernel",
        "error 0.",
        "wan_block between-products",
        "flux_block whole",
        "torch.add",
    ):
        assert part in output
    assert "not on generated video" in (tmp_path / "plot.svg").read_text()


def test_candidates_are_warmed_up_and_interleaved(mindiesd, pretend):
    (row,) = bench_rope(mindiesd, "--rounds", "2", "--json")["results"]
    order = ["ours", "peer#a", "peer#b", "other"]
    assert pretend[1] == order * 3 + order[1:] + order[:1]
    assert (row["seconds"], row["peers"], row["variants"], row["speed_up"]) == (2, {"peer": 6}, {"other": 1}, 3)
    assert row["notes"] == ["absent does not run here: ZeroDivisionError: division by zero"]
    assert "cpu 3.00x" in mindiesd("ops")


def test_the_share_of_the_ceiling(monkeypatch):
    ours = lambda: None  # noqa: E731
    monkeypatch.setattr(timing, "_wall_clock", lambda device, run, calls: 4.0 if run is ours else 1.0)
    setting = Setting(torch.device("cpu"), torch.bfloat16, quick=True)
    assert timing.time_race(Race(ours, traffic=8000), setting, 1).share == 0.25
    assert timing.time_race(Race(ours, flops=4 * 128**3), setting, 1).share == 0.5


def test_a_wrong_result_is_not_timed(mindiesd, monkeypatch):
    race = Race(lambda: torch.ones(3), {"eager": lambda: torch.ones(3) * 2})
    monkeypatch.setitem(SUBJECTS, "rope", lambda setting: [Case("FLUX", lambda: race)])
    output = bench_rope(mindiesd, code=1)
    assert "differs from that of eager" in output
    assert "reproduce: mindiesd bench rope --device cpu --dtype float32 --case FLUX" in output


@pytest.mark.parametrize(
    ("change", "code"),
    [({"ours": 2.3}, 0), ({"ours": 3.0}, 1), ({"ours": 4.0, "peer#a": 16.0, "peer#b": 12.0}, 0)],
    ids=["within_the_tolerance", "slower", "a_busy_machine"],
)
def test_a_baseline(change, code, mindiesd, pretend, tmp_path):
    bench_rope(mindiesd, "--case", "*", "--save", tmp_path / "saved.json")
    pretend[0].update(change)
    before = (tmp_path / "saved.json").read_text()
    output = bench_rope(mindiesd, "--baseline", tmp_path / "saved.json", "--save", tmp_path / "saved.json", code=code)
    assert f"{change['ours'] / 2:.2f} of the baseline's time" in output
    assert ("SLOWER" in output) == ((tmp_path / "saved.json").read_text() == before) == bool(code)
    assert ("peers slowed too" in output) == ("peer#a" in change)


def test_an_interrupted_run_keeps_what_has_finished(mindiesd, pretend, monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setitem(SUBJECTS, "adaln", lambda setting: [Case("FLUX", interrupt)])
    bench_rope(mindiesd, "adaln", "rms_norm", "--save", tmp_path / "saved.json", code=1)
    assert [row["operator"] for row in json.loads((tmp_path / "saved.json").read_text())["results"]] == ["rope"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_stays_readable(encoding, mindiesd, pretend, tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    (row,) = bench_rope(mindiesd, "--baseline", tmp_path / "old.json", "--tolerance", "inf", "--json")["results"]
    assert row["baseline"]["time_ratio"] == 2 / json.loads(VERSION_1.read_text())["results"][0]["seconds"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 is newer"),
        ({"format": "other"}, "should be 'mindiesd-bench'"),
        ({"device": "cuda"}, "was measured on cuda"),
        ({"results": []}, "none of the chosen cases"),
        ({"results": [3]}, "'results[0]': should be an object"),
        (
            {"results": [{"operator": "rope", "case": "FLUX", "dtype": "float32", "seconds": 0}]},
            "seconds': should be greater than 0",
        ),
    ],
)
def test_a_bad_baseline_is_refused_before_any_timing(change, message, mindiesd, pretend, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    assert message in bench_rope(mindiesd, "--baseline", tmp_path / "old.json", code=2)
    assert pretend[1] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--save", "notes.txt"], "replaces only earlier results"),
        (["--save", "missing/results.json"], "folder that exists"),
        (["--plot", "both.png", "--save", "both.png"], "different files"),
        (["--plot", "plot.xyz"], "--plot must end in"),
        (["--case", "flax"], "there is no case 'flax'"),
        (["--tolerance", "nan"], "--tolerance must be"),
        (["wan_blok"], "Did you mean wan_block"),
    ],
)
def test_bad_usage_loses_nothing(arguments, message, mindiesd, pretend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("mine")
    assert message in bench_rope(mindiesd, *arguments, code=2)
    assert (pretend[1], Path("notes.txt").read_text()) == ([], "mine")


def test_a_missing_package_is_named(mindiesd, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "pip install matplotlib" in bench_rope(mindiesd, "--plot", tmp_path / "plot.png", code=2)
