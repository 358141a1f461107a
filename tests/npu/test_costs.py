"""What a call launches, whether it waits for the device, and how many bytes it moves."""

import itertools
import math

import pytest
import torch

from mindiesd import attention_forward, attention_forward_varlen, ops, sparse_attention
from mindiesd._attention.geometry import Clip, Geometry
from mindiesd._attention.reorder import TokenOrder
from mindiesd.sparse import Clustered, Order, Problem, attend_sparsely

from .. import cann
from ..helpers import ROOT

pytestmark = [pytest.mark.npu, pytest.mark.stand_in]
WAN_GRID = (21, 45, 80)
WAN = (1, math.prod(WAN_GRID), 40, 128)
PROBLEM = Problem(*[Geometry(WAN[1], 128, (Clip(0, *WAN_GRID),))] * 2, sparsity=0.8, scale=128**-0.5)
TENSOR_BYTES = 2 * math.prod(WAN)


def counting(only=False):
    return cann.Controls().counting(only)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="npu")


def sparse(**settings):
    shared = {"input_layout": "BSND", "sparsity": 0.8, "latent_shape_q": WAN_GRID}
    return lambda q, k, v: sparse_attention(q, k, v, **shared | settings)


def with_a_kept_order(*operands):
    positions = empty(1, WAN[2], WAN[1], dtype=torch.int32)
    order = Order(*[TokenOrder(positions, empty(PROBLEM.keys.blocks, dtype=torch.bool))] * 2)
    attend_sparsely(*(x.transpose(1, 2) for x in operands), Clustered(), PROBLEM, order, tokens_first=True)


def packed(q, k, v):
    offsets = list(range(0, WAN[1] + 1, WAN[1] // 21))
    return attention_forward_varlen(q[0], k[0], v[0], offsets, offsets)


def padded(dtype):
    return lambda q, k, v: attention_forward(q, k, v, empty(1, 1, 1, WAN[1], dtype=dtype))


def trained(call):
    def forward_and_backward(*operands):
        leaves = [x.detach().requires_grad_() for x in operands]
        torch.autograd.grad(call(*leaves), leaves, empty(*WAN))

    return forward_and_backward


# The most launches, and the most bytes in units of one operand. Attention cannot do with under 4 of those.
BUDGETS = {
    "Dense": (attention_forward, 1, 4.3),
    "Dense, with a boolean padding mask": (padded(torch.bool), 20, 10.5),
    "Dense, with an additive padding mask": (padded(torch.float32), 25, 10.5),
    "Dense, causal": (lambda q, k, v: attention_forward(q, k, v, causal=True), 40, 22.5),
    "A packed batch of 21 segments": (packed, 1, 4.3),
    "`rf_v2`": (sparse(sparse_type="rf_v2"), 230, 18.5),
    "`rf_v2` with `compensate`": (sparse(sparse_type="rf_v2", compensate=True), 230, 37),
    "`clustered`": (sparse(sparse_type="clustered"), 850, 103),
    "`clustered`, with a kept order": (with_a_kept_order, 220, 54.2),
    "`ada_bsa`": (sparse(sparse_type="ada_bsa"), 850, 85),
    "`rf_v2`, forward and backward": (trained(sparse(sparse_type="rf_v2")), 280, 43),
    "`clustered`, forward and backward": (trained(sparse(sparse_type="clustered")), 1850, 297),
}


@pytest.fixture(scope="module")
def wan_ledgers():
    ledgers = {}
    with counting(only=True):
        operands = [empty(*WAN) for _ in range(3)]
        for method in ("rf_v2", "clustered"):  # a geometry's first call also builds its constants
            sparse(sparse_type=method)(*operands)
        for name, (call, *_) in BUDGETS.items():
            with counting(only=True) as ledgers[name]:
                call(*operands)
    del operands
    torch.npu.empty_cache()  # this memory does not hold the NaN that other tests rely on
    return ledgers


@pytest.mark.parametrize("name", BUDGETS)
def test_a_call_of_wans_size_keeps_to_its_budget(name, wan_ledgers):
    ledger, (_, launches, operands) = wan_ledgers[name], BUDGETS[name]
    assert ledger.waits == 0
    assert len(ledger.launches) <= launches
    assert ledger.bytes_moved / TENSOR_BYTES <= operands, sorted(ledger.launches, key=lambda launch: -launch[1])[:20]


def test_the_backward_pass_of_clustered_attention_keeps_to_its_own(wan_ledgers):
    forward, both = wan_ledgers["`clustered`"], wan_ledgers["`clustered`, forward and backward"]
    assert len(both.launches) - len(forward.launches) <= 1000
    assert both.bytes_moved - forward.bytes_moved <= 150e9


def test_the_table_in_the_docs_is_current(wan_ledgers):
    rows = [
        f"| {name} | {len(ledger.launches):,} | {ledger.waits} | {ledger.bytes_moved / 1e9:.1f} |"
        for name, ledger in wan_ledgers.items()
    ]
    assert "\n".join(rows) in (ROOT / "docs/npu.md").read_text(), "the table should be:\n" + "\n".join(rows)


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_no_mask_makes_dense_attention_build_the_scores(head_first, causal):
    heads, tokens = 16, 3000
    shapes = [(1, 1, 1, tokens), (2, heads, 1, tokens), (tokens, tokens), (2, 1, tokens, tokens)]
    for shape, dtype in itertools.product(shapes, (torch.bool, torch.float32)):
        with counting(only=True) as ledger:
            q = empty(2, heads, tokens, 16) if head_first else empty(2, tokens, heads, 16)
            attention_forward(q, q, q, empty(*shape, dtype=dtype), head_first=head_first, causal=causal)
        largest_allowed = 2 * heads * 1024 * tokens * 2  # one chunk's scores, in the operands' dtype
        if shape[1] != heads or not causal:
            assert max(size for _, size in ledger.launches) < largest_allowed, (shape, dtype)
        assert ledger.count("flash_attention") > 0
        assert ledger.waits == 0
    del q
    torch.npu.empty_cache()


def test_a_causal_packed_batch_is_one_launch_of_attention():
    q = torch.randn(20, 2, 16).half().npu()
    with counting() as ledger:
        attention_forward_varlen(q, q, q, [0, 3, 3, 3, 20], [0, 3, 3, 3, 20], causal=True)
    assert (ledger.count("flash_attention"), ledger.waits) == (1, 0)


def test_la_gets_its_log_sum_exp_from_the_same_launch():
    q = torch.randn(1, 2, 20, 16).half().npu()
    with counting() as ledger:
        ops.la(q, q, q)
    assert ledger.count("flash_attention") == 1
    assert not any(ledger.count(product) for product in ("matmul", "bmm"))


class TestTheStandInNotices:
    def test_a_wait(self):
        x = torch.ones(4).npu()
        for read in (x.tolist, x[0].item, x.nonzero, lambda: x[x > 0], lambda: torch.ones(4).npu()):
            with counting() as ledger:
                read()
            assert ledger.waits == 1

    def test_aicpu(self):
        numbers = torch.arange(4).npu()
        for call in (
            lambda: numbers // 2,
            lambda: numbers >> 1,
            lambda: numbers.sort(),
            lambda: numbers.masked_fill(numbers > 1, 0),
            lambda: (numbers > 1).scatter_(0, numbers, True),
            lambda: torch.ones(4, 4).npu()[numbers[:, None], numbers],
        ):
            with pytest.raises(AssertionError, match="runs on AICPU"):
                call()

    def test_that_sdpa_builds_the_scores_for_an_additive_mask(self):
        q, mask = torch.randn(1, 2, 8, 16).half().npu(), torch.ones(8, 8).half().npu()
        for given, launches in ((mask, 0), (mask > 0, 1)):
            with counting() as ledger:
                torch.nn.functional.scaled_dot_product_attention(q, q, q, given)
            assert ledger.count("flash_attention") == launches
