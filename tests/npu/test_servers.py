"""The servers' NPU platforms, with the plugin, against the CPU."""

import pytest
import torch

from ..integrations import servers
from ..integrations.stand_ins import exact

pytestmark = [pytest.mark.npu, pytest.mark.stand_in]
ON = {"MINDIESD_SERVER_ATTENTION": "clustered", "MINDIESD_TEXT_TOKENS": "64"}


def in_vllm_omni(step, *operands):
    with servers.omni_request(step):
        return servers.omni_layer(heads=1, size=64, sparsity=0.9, start_step=1)(*operands)


def in_sglang(step, *operands):
    with servers.sglang_step(step, sparsity=0.9, skip_first_steps=1) as metadata:
        return servers.sglang_layer(heads=1, size=64).forward(*operands, metadata)


@pytest.mark.parametrize(("server", "attend"), [(servers.vllm_omni, in_vllm_omni), (servers.sglang, in_sglang)])
@torch.no_grad()
def test_dense_and_sparse_steps(server, attend):
    operands = torch.randn(3, 1, 2048, 1, 64, generator=torch.Generator().manual_seed(0)).half()
    with server("npu", **ON):
        dense = attend(0, *operands[:, :, :128].npu()).cpu()
        sparse = attend(1, *operands.npu()).cpu()
    torch.testing.assert_close(dense, exact(*operands[:, :, :128], servers.SCALE), atol=4e-3, rtol=0)
    error = (sparse - exact(*operands, servers.SCALE)).abs().amax((0, 2, 3))
    assert error[:64].max() < 4e-3
    assert error[-64:].max() < 4e-3
    assert 4e-3 < error.median() < 1
