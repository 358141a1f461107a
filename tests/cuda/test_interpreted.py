"""The CUDA path on CPU tensors, with the kernels in Triton's interpreter. It is chosen before Triton is imported."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from mindiesd._cuda import steps as cuda_steps
from mindiesd.sparse import steps, windowed
from mindiesd.sparse.geometry import Clip, Geometry
from mindiesd.testing import FUSED_LAYERS
from mindiesd.testing.attention import BLOCK_SPARSE, RAINFUSION
from mindiesd.testing.record import find_operator

from ..helpers import DTYPES, ROOT, check_against_reference, run
from ..sparse.test_compensation import SMALL_BLOCKS, check_call
from .bad_tables import check_bad_entries_are_skipped

# One dtype per sample, in rotation, because the interpreter is slow.
SAMPLES = [
    pytest.param(record, sample, DTYPES[(i + j) % 3], id=f"{record.name}-{sample.name}")
    for i, record in enumerate((RAINFUSION, BLOCK_SPARSE, *FUSED_LAYERS))
    for j, sample in enumerate(record.samples)
    # The mask becomes tables before it reaches the kernel, so a few of its samples suffice.
    if record.name != "block_sparse_attention" or sample.name in ("packed_batch", "padded_batch")
    # The types of norm_rope_concat only choose among stages that the kernel has in other operators too.
    if not sample.name.startswith("types_") or j % 7 == 0
]


def as_on_cuda(name):
    operator, cuda = find_operator(name), torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    return lambda **arguments: operator.redispatch(cuda, **arguments)


@pytest.mark.session
def test_in_a_child_process():
    environment = os.environ | {"TRITON_INTERPRET": "1", "MINDIESD_CUDA_KERNEL": "triton"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "interpreted", __file__]
    assert "passed" in run(*command, env=environment, cwd=ROOT).stdout.splitlines()[-1]


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
class TestInterpreted:
    @pytest.mark.parametrize(("record", "sample", "dtype"), SAMPLES)
    def test_sample(self, record, sample, dtype):
        check_against_reference(record, sample.make(dtype), "cpu", as_on_cuda(record.operators[0]))

    def test_bad_entries(self):
        def call(query, key, value, select_idx, select_num_idx, scale, **_):
            # Below the operator, which would raise for CPU tensors.
            out, lse = torch.empty_like(query), torch.empty(query.shape[:2])
            views = [x.transpose(0, 1)[None] for x in (query, key, value, select_idx, select_num_idx, out, lse)]
            torch.ops.mindiesd_internal.attend_run(*views, 128, 128, scale)
            return out, lse

        check_bad_entries_are_skipped(call, "cpu")

    @pytest.mark.parametrize("token_axis", [1, 2])
    def test_the_fused_steps_match_the_plain_ones(self, token_axis):
        geometry = Geometry(365, 40, True, (Clip(5, 4, 9, 10),)).encode()
        x = torch.randn(2, 2, 365, 24, generator=torch.Generator().manual_seed(0)).half().transpose(token_axis, 2)
        means = steps.permute_and_pool(x, token_axis, geometry)[1]
        for name, arguments in (
            ("permute_tokens", (x, token_axis, geometry, True)),
            ("permute_and_pool", (x, token_axis, geometry)),
            ("select_blocks", (means, means[:, :1], geometry, geometry, -0.5, 7)),
        ):
            torch.testing.assert_close(getattr(cuda_steps, name)(*arguments), getattr(steps, name)(*arguments))

    @pytest.mark.parametrize(
        ("options", "layout", "dtype"),
        [
            (SMALL_BLOCKS | {"scale": -0.2}, "BSND", torch.float32),
            ({"latent_shape_q": (1, 8, 18), "latent_shape_k": (1, 9, 250), "block_size": 160}, "BNSD", torch.float16),
        ],
    )
    def test_compensation(self, options, layout, dtype, monkeypatch):
        operators = SimpleNamespace(**vars(steps), pool_groups=cuda_steps.pool_groups)
        operators.attend_to_means = cuda_steps.attend_to_means
        monkeypatch.setattr(windowed, "_ops", operators)
        check_call(options | {"protect_first_frame": False}, layout, "cpu", dtype)
