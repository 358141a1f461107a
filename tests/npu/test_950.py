"""What only the 950 gets wrong or refuses."""

import pytest
import torch

from mindiesd.testing.attention import BLOCK_SPARSE, RAINFUSION
from mindiesd.testing.attention_case import AttentionCase
from mindiesd.testing.record import Draw, to_device

from .. import cann
from ..helpers import check_against_reference

pytestmark = [pytest.mark.npu, pytest.mark.stand_in, pytest.mark.ascend950]


def errors_with_a_shared_offset(case, dtype, **more):
    """Of the result, relatively, and of the log-sum-exp. The scores of a row lie near plus or minus 100."""
    arguments = case.with_mask(dtype) | more
    arguments["key"] = arguments["key"] + 100 * Draw(dtype)(case.head_size)
    found = torch.ops.mindiesd.block_sparse_attention(**to_device(arguments, "npu"))
    (out, lse), (exact, exact_lse) = (x.cpu().double() for x in found), BLOCK_SPARSE.reference(arguments, torch.float64)
    assert torch.equal(lse.isinf(), exact_lse.isinf())
    return (out - exact).norm() / exact.norm(), (lse - exact_lse)[exact_lse.isfinite()].abs().max()


@pytest.mark.parametrize("hint", [0, 1, 4])
def test_scores_are_not_rounded_to_16_bits(hint):
    error, lse_error = errors_with_a_shared_offset(AttentionCase(), torch.bfloat16, inner_precise=hint)
    assert error < 0.003
    assert lse_error < 1e-4


@pytest.mark.parametrize("layout", ["TND", "BNSD"])
def test_empty_rows_and_samples_never_reach_the_kernel(layout):
    case = AttentionCase(q_lens=(200, 9, 0, 130), kv_lens=(300, 0, 5, 100), layout=layout, density=0.3)
    check_against_reference(BLOCK_SPARSE, case.with_mask(torch.float16), "npu")
    check_against_reference(RAINFUSION, case.with_tables(torch.float16), "npu")


@pytest.mark.last  # the refusal is remembered
def test_a_release_that_rounds_the_scores_gets_centred_keys():
    controls = cann.Controls()
    controls.lack_float32_softmax(True)
    for layout in ("TND", "BNSD"):
        case = AttentionCase(q_lens=(130, 50), kv_lens=(300, 140), heads=4, layout=layout)
        error, lse_error = errors_with_a_shared_offset(case, torch.bfloat16)
        assert error < 0.01
        assert lse_error < 0.01
    controls.lack_float32_softmax(False)
    # In float16 the products, though not the scores, are past the end of the range.
    arguments = AttentionCase(magnitude=60, density=1).with_mask(torch.float16)
    arguments["key"][299] = torch.nan
    arguments["block_sparse_mask"][..., 2] = 0
    assert torch.ops.mindiesd.block_sparse_attention(**to_device(arguments, "npu"))[0].isfinite().all()
    assert controls.state()["arguments"]["innerPrecise"] == 4
