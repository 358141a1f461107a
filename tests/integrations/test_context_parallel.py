"""`sparsify` inside diffusers' own Ulysses, on two gloo processes."""

import pytest

from . import context_parallel_cases as cases
from .ranks import Ranks

pytestmark = pytest.mark.xdist_group("ulysses")  # they share the process that the ranks are forked from


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


@pytest.mark.parametrize(
    ("name", "method", "text", "sparse_first"),
    [
        ("wan", "rainfusion", 6, False),
        ("flux", "clustered", 6, False),
        ("flux", "rainfusion", 7, True),
        ("qwen_image", "clustered", 6, True),
    ],
)
def test_against_one_process(ranks, name, method, text, sparse_first):
    ranks.run(cases.matches_one_process, name, method, text, sparse_first)


def test_calibration_with_heads_that_do_not_divide(ranks):
    ranks.run(cases.unequal_heads_give_the_plan_and_the_result_of_one_process)


@pytest.mark.parametrize("case", [cases.refuses_the_backward_pass, cases.refuses_ring_attention])
def test_refusals(ranks, case):
    ranks.run(case)
