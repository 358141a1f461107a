"""Dense attention through torch_npu's own wrappers of CANN's flash attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mindiesd import attention_forward, sparse_attention
from mindiesd.testing.accuracy import judge
from mindiesd.testing.record import Draw
from mindiesd.testing.routes import ROUTES, SLACK

from .. import cann

pytestmark = [pytest.mark.npu, pytest.mark.stand_in]


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
def test_the_stand_in_serves_both_of_torch_npus_operators(layout):
    draw = Draw(torch.float16)
    q, k, v = draw(2, 4, 9, 16), draw(2, 2, 11, 16), draw(2, 2, 11, 16)
    expected = scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=0.3, enable_gqa=True)
    arrange = {"BNSD": lambda x: x, "BSND": lambda x: x.transpose(1, 2), "BSH": lambda x: x.transpose(1, 2).flatten(2)}
    operands = [arrange[layout](x).npu() for x in (q, k, v)]
    trained = torch.ops.npu.npu_fusion_attention(*operands, 4, layout, scale=0.3)
    inferred = torch.ops.npu.npu_fused_infer_attention_score(
        *operands, num_heads=4, num_key_value_heads=2, input_layout=layout, scale=0.3
    )
    for out, *_ in (trained, inferred):
        torch.testing.assert_close(out.cpu(), arrange[layout](expected).half())


def captured(call):
    controls = cann.Controls()
    controls.pretend_to_capture(True)
    try:
        with controls.counting() as ledger:
            call()
    finally:
        controls.pretend_to_capture(False)
    assert ledger.waits == 0


def test_the_stand_in_notices_a_stream_that_is_never_joined():
    q = torch.zeros(1, 1, 4, 16).half().npu()
    with pytest.raises(AssertionError, match="status 107025"):
        captured(lambda: torch.ops.npu.npu_fusion_attention(q, q, q, 1, "BNSD"))


@pytest.mark.parametrize("settings", [None, {"sparse_type": "clustered"}, {"sparse_type": "rf_v2", "compensate": True}])
def test_a_graph_can_capture_a_call_and_its_gradient(settings):
    q = Draw(torch.float16)(1, 384, 1, 16).npu().requires_grad_()
    sparse = {"input_layout": "BSND", "sparsity": 0.6, "latent_shape_q": (6, 8, 8)}

    def train():
        out = sparse_attention(q, q, q, **sparse | settings) if settings else attention_forward(q, q, q)
        torch.autograd.grad(out, q, out)

    train()  # as before any capture
    with torch.npu.stream(torch.npu.Stream()):
        captured(train)


@pytest.mark.parametrize(
    ("keys", "dtype", "size", "is_additive", "causal"),
    [
        (16_387, torch.float32, 4, True, False),
        (32_771, torch.bfloat16, 4, True, True),
        (75_600, torch.float16, 4, False, False),
        (65_541, torch.float16, 4, False, True),
        (65_541, torch.float32, 3, False, False),  # through torch_npu's SDPA
    ],
)
def test_long_masks_are_read_right(keys, dtype, size, is_additive, causal):
    draw = Draw(dtype)
    mask = draw(1 if causal else 3, keys, dtype=torch.float32)
    mask = mask if is_additive else mask.index_fill(1, torch.tensor(0), 1) > 0
    operands = {"query": draw(1, 3, 2, size), "key": draw(1, keys, 1, size), "value": draw(1, keys, 1, size)}
    (route,) = (route for route in ROUTES if route.name == "attention_forward")
    accuracy = judge(route, operands | {"attn_mask": mask, "causal": causal}, "npu", route.wrapper)
    assert accuracy.error <= SLACK * accuracy.allowed
