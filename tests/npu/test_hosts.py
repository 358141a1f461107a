"""A sparsified model that calls torch_npu's own attention."""

import pytest
import torch

from mindiesd import sparse_attention, sparsify

from ..integrations.toys import Calls

pytestmark = pytest.mark.npu
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}


def training(q, k, v, layout, **options):
    import torch_npu

    lengths = {"actual_seq_qlen": (384, 768), "actual_seq_kvlen": (384, 768)} if layout == "TND" else {}
    return torch_npu.npu_fusion_attention(q, k, v, 2, layout, scale=0.3, **lengths, **options)[0]


def inference(q, k, v, layout, **options):
    import torch_npu

    options |= {"num_heads": 2, "input_layout": layout, "scale": 0.3, "pre_tokens": 65535, "next_tokens": 65535}
    return torch_npu.npu_fused_infer_attention_score(q, k, v, **options)[0]


def operands():
    return torch.randn(3, 2, 2, 384, 16, generator=torch.Generator().manual_seed(0)).half().npu().unbind()


@pytest.mark.parametrize(
    ("kernel", "layout"), [(training, "SBH"), (training, "TND"), (inference, "BNSD"), (inference, "BSH")]
)
def test_it_is_sparse_in_each_layout(kernel, layout):
    model, inputs = Calls(kernel), operands()
    wanted = sparse_attention(*inputs, scale=0.3, sparse_type="clustered", sparsity=0.6)
    with sparsify(model, 0.6, min_tokens=0, dense_layers=()):
        found = model(*(LAYOUTS[layout](x).contiguous() for x in inputs), layout)
    torch.testing.assert_close(found.cpu(), LAYOUTS[layout](wanted.cpu()), atol=2e-3, rtol=0)


def test_padding_is_honoured():
    model, inputs, hidden = Calls(training), operands(), (torch.arange(384) >= 300).repeat(2, 1, 384, 1).npu()
    dense = model(*inputs, "BNSD", atten_mask=hidden)
    with sparsify(model, 0.0, min_tokens=0, dense_layers=()) as sparse:
        torch.testing.assert_close(model(*inputs, "BNSD", atten_mask=hidden).cpu(), dense.cpu(), atol=4e-3, rtol=0)
    assert sparse.report().layers[0].sparse_calls == 1


def test_a_wanted_log_sum_exp_stays_with_its_kernel():
    model, inputs = Calls(inference), operands()
    dense = model(*inputs, "BNSD", softmax_lse_flag=True)
    with pytest.warns(UserWarning, match="softmax_lse_flag"), sparsify(model, min_tokens=0, dense_layers=()):
        assert torch.equal(model(*inputs, "BNSD", softmax_lse_flag=True).cpu(), dense.cpu())
