import os
import re
import sys

import pytest

from ..helpers import ROOT, run
from .tools import calls, compare, place

pytestmark = pytest.mark.xdist_group("probe_ranks")


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MINDIE_LOG_LEVEL": "", "RANK": "7"}
    result = run(sys.executable, "-m", "tests.probe.two_ranks", folder, cwd=ROOT, env=environment)
    (folder / "log").write_text(result.stderr)
    return folder


def means(tensors):
    return [each["unread"] or each["statistics"]["mean"] for each in tensors.values()]


@pytest.mark.parametrize("rank", [0, 1])
def test_collectives_are_read_before_they_start_and_once_they_complete(dumps, rank):
    def last(name):
        call = calls(dumps / "collectives", name, rank)[-1]
        return means(call["inputs"]), means(call["outputs"])

    mine, other = 1 + rank, 2 - rank
    assert last("c10d::allreduce_") == ([mine], [3])
    assert last("c10d::recv_") == (["uninitialised"], [other])
    assert last("c10d::_allgather_base_") == (["uninitialised", mine], [1.5])
    assert last("c10d::_reduce_scatter_base_") == (["uninitialised", mine], [3])
    assert last("_c10d_functional::all_reduce") == ([mine], [2])
    assert last("Apply") == ([mine], [other, 1.5, 3, 2])


def test_a_tensor_in_flight_is_not_read(dumps):
    assert means(calls(dumps / "collectives", "aten::view")[0]["outputs"]) == ["in flight"]
    assert means(calls(dumps / "abandoned", "c10d::allreduce_")[0]["outputs"]) == ["in flight"]


def test_two_runs_of_collectives_agree(dumps):
    assert compare(dumps / "collectives", dumps / "collectives_again")["differences"] == []


def test_a_fault_is_found_on_its_own_rank(dumps):
    report = compare(dumps / "good", dumps / "faulty")
    assert (report["first_divergence"]["rank"], *place(report["first_divergence"])) == (1, "1", "aten::mul.Tensor")
    assert {each["rank"] for each in report["differences"]} == {0, 1}


def test_a_killed_run_compares_as_far_as_it_goes(dumps):
    report = compare(dumps / "whole", dumps / "killed")
    assert (report["agree"], report["complete"], report["compared"]) == (False, False, 2)


def test_log_lines_take_their_rank_from_the_process_group(dumps):
    lines = re.findall(r"\[rank (\d)\] mindiesd INFO: (.*)", (dumps / "log").read_text())
    assert sorted(lines) == [("0", "every rank"), ("0", "one rank"), ("1", "every rank")]
