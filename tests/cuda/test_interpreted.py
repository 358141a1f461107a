"""The CUDA path on CPU tensors, with the kernels in Triton's interpreter. It is chosen before Triton is imported."""

import itertools
import os
import pickle
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindiesd import OnlineQuantConfig, quantize, sparse_attention
from mindiesd._cuda import steps as cuda_steps
from mindiesd.testing import FUSED_LAYERS, clustering
from mindiesd.testing.accuracy import judge
from mindiesd.testing.attention import BLOCK_SPARSE, RAINFUSION
from mindiesd.testing.quantized_linear import as_cublas_tiles
from mindiesd.testing.record import Draw
from mindiesd.testing.routes import ROUTES
from mindiesd.testing.steps import STEPS

from ..helpers import DTYPES, ROOT, check_against_reference, run
from ..ops.test_steps import check_step
from ..sparse import test_clustered
from ..sparse.test_compensation import SMALL_BLOCKS, check_call
from . import EXHAUSTIVE, checks_8bit, gradient_checks
from .bad_tables import check_bad_rows_are_nan
from .workloads import as_on_cuda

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
# Each case costs about a second, and several in float32, whose tiles are small.
GRADIENTS = [
    *((name, torch.float32) for name in ("empty_samples", "small_and_steep")),
    *((name, torch.float16) for name in ("huge_scores", "small_blocks", "no_keys", "no_queries", "zero_scale")),
    *((name, torch.bfloat16) for name in ("packed_batch", "grouped_heads_in_a_ragged_batch", "wide_and_long_blocks")),
]
MEANS = [(name, DTYPES[(i + 2) % 3]) for i, name in enumerate(gradient_checks.MEANS_CASES)]
CHECKED_DTYPES = DTYPES if EXHAUSTIVE else [torch.float16]
if EXHAUSTIVE:
    MEANS = list(itertools.product(gradient_checks.MEANS_CASES, DTYPES))
    GRADIENTS = list(itertools.product(gradient_checks.GRADIENT_CASES, DTYPES))


def write_into(state, other, call):
    call()
    for name, entry in other.state_dict().items():
        state[name].data.copy_(entry)


def assign_and_write(model, other, call):
    model.load_state_dict(state := {name: x.clone() for name, x in model.state_dict().items()}, assign=True)
    write_into(state, other, call)


def write_from_afar(model, call, *_):
    """As another process would."""
    call()
    model[0].weight.scale.data.add_(1)


def receive_and_write(model, other, call):
    model[0].weight = pickle.loads(pickle.dumps(other[0].weight))
    write_from_afar(model, call)


CHANGES = {
    "in_place": lambda model, *_: model[0].weight.data[:3].mul_(8),
    "loaded": lambda model, other, _: model.load_state_dict(other.state_dict()),
    "scales": lambda model, *_: model[0].weight.scale.add_(1),
    "state_dict": lambda model, *rest: write_into(model.state_dict(), *rest),
    "assigned": assign_and_write,
    "shared_memory": lambda model, _, call: write_from_afar(model.share_memory(), call),
    "sent": lambda model, _, call: write_from_afar(model, call, pickle.dumps(model)),
    "received": receive_and_write,
}


class AsOnCuda(TorchDispatchMode):
    """Sends the steps whose names end in a certain way to their CUDA forms."""

    def __init__(self, ending=""):
        super().__init__()
        self.ending = ending

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        cuda, is_step = torch._C.DispatchKey.CUDA, op.namespace == "mindiesd_internal"
        if is_step and op.name().endswith(self.ending) and op.has_kernel_for_dispatch_key(cuda):
            with self:
                return op.redispatch(torch._C.DispatchKeySet(cuda), *args, **(kwargs or {}))
        return op(*args, **(kwargs or {}))


@pytest.fixture
def cuda_path(monkeypatch):
    monkeypatch.setattr("mindiesd.sparse.method.has_fused_steps", lambda x: True)
    with AsOnCuda():
        yield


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

    def test_clustered_attention(self, cuda_path):
        test_clustered.check_call((150, 150, {"txt_len": 3, "block_size": 64}), "cpu", size=40, batch=1)

    @pytest.mark.parametrize("value", [0.0, torch.nan])
    def test_tokens_that_tie_keep_their_order(self, value):
        x, members = torch.full((1, 1, 150, 32), value), torch.arange(150)
        assert torch.equal(cuda_steps.STEPS["cluster_tokens"](x, members, 100, 32)[0, 0], members)

    def test_a_slope_beyond_float16_stays_finite(self):
        arguments = next(step for step in STEPS if step.name == "merge_and_undo").make(Draw(torch.float16))
        arguments["slope"][0, 0, 0, 0], arguments["query"][..., 0] = 1e6, 2**-12
        found = as_on_cuda("mindiesd_internal::merge_and_undo")(**arguments)
        arguments["slope"][0, 0, 0, 0] = 65504
        torch.testing.assert_close(
            found, torch.ops.mindiesd_internal.merge_and_undo(**arguments), rtol=0.003, atol=0.003
        )

    def test_levels_that_share_a_launch(self):
        x, members = Draw(torch.float32)(1, 1, 700, 32) / 6, torch.arange(3, 700)
        found = cuda_steps.STEPS["cluster_tokens"](x, members, 150, 64)
        assert torch.equal(found, clustering.cluster_tokens(x.double(), members, 150, 64))

    def test_ties_at_the_threshold_go_to_the_earlier_programs(self):
        harm, operator = Draw(torch.float32)(1, 2, 41, 53).round(), torch.ops.mindiesd_internal.harmful_blocks
        assert torch.equal(cuda_steps.STEPS["harmful_blocks"](harm, 2500, 41, 53), operator(harm, 2500, 41, 53))

    @pytest.mark.parametrize("name", [step.name for step in STEPS if step.at_a_models_size])
    def test_the_check_of_fused_steps(self, name):
        (route,) = (route for route in ROUTES if route.name == "fused_steps")

        def call(**arguments):
            with AsOnCuda():
                return route.wrapper(**arguments)

        judge(route, next(x for x in route.samples if x.name == name).make(torch.bfloat16), "cpu", call).check()

    @pytest.mark.parametrize("block", [128, 100])
    def test_bad_entries(self, block):
        def call(query, key, value, select_idx, select_num_idx, scale, **_):
            # Below the operator, which would raise for CPU tensors.
            out, lse = torch.empty_like(query), torch.empty(query.shape[:2])
            views = [x.transpose(0, 1)[None] for x in (query, key, value, select_idx, select_num_idx, out, lse)]
            torch.ops.mindiesd_internal.attend_run(*views, 128, block, scale)
            return out, lse

        check_bad_rows_are_nan(call, "cpu", block)

    @pytest.mark.parametrize("step", [step for step in STEPS if step.name in cuda_steps.STEPS], ids=lambda s: s.name)
    def test_step(self, step):
        check_step(step, "cpu", torch.float16, as_on_cuda(f"mindiesd_internal::{step.name}"))

    @pytest.mark.parametrize(("limit", "value"), [("_PAIRS_PER_PIECE", 1), ("_MAX_KEY_BLOCKS", 4)])
    def test_large_selections(self, limit, value, monkeypatch):
        monkeypatch.setattr(f"mindiesd._cuda.{'steps' if value == 1 else 'kernels.selection'}.{limit}", value)
        self.test_step(next(step for step in STEPS if step.name == "best_blocks"))

    @pytest.mark.parametrize(
        ("options", "layout", "dtype"),
        [
            (SMALL_BLOCKS | {"latent_shape_q": (2, 8, 9), "scale": -0.2}, "BSND", torch.float32),
            ({"latent_shape_q": (1, 2, 9), "latent_shape_k": (1, 9, 240), "block_size": 1000}, "BNSD", torch.float16),
        ],
    )
    def test_compensation(self, options, layout, dtype, cuda_path):
        check_call(options | {"protect_first_frame": False}, layout, "cpu", dtype)


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
class Test8Bit:
    @pytest.mark.parametrize("name", checks_8bit.ATTENTION)
    def test_attention(self, name):
        checks_8bit.check_attention(name, "cpu")

    @pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
    def test_the_sample_of_check(self, architecture, cuda_path, monkeypatch):
        monkeypatch.setattr("mindiesd._cuda.support.architecture", lambda device: architecture)
        (route,) = (route for route in ROUTES if route.name == "mix_attention")
        judge(route, route.samples[0].make(torch.float32), "cpu", route.wrapper).check()

    @pytest.mark.parametrize("case", checks_8bit.REORDERING, ids=str)
    def test_rounding_while_reordering(self, case):
        checks_8bit.check_rounding_while_reordering(*case, "cpu")

    def test_a_clustered_call(self, monkeypatch):
        q, k, v = Draw(torch.float16)(3, 1, 200, 1, 24)
        options = {"sparse_type": "clustered", "sparsity": 0.6, "block_size": 64, "precision": "mix"}
        call = partial(sparse_attention, q, k + 3, v, input_layout="BSND", **options)
        plain = call().float()
        monkeypatch.setattr("mindiesd.sparse.method.has_fused_steps", lambda x: True)
        with AsOnCuda(("reorder_operands", "attend_codes", "merge_and_undo")):
            assert (call() - plain).norm() < 0.003 * plain.norm()

    def test_the_end_of_float16(self, cuda_path):
        checks_8bit.check_the_end_of_float16("cpu")

    @pytest.mark.parametrize("case", checks_8bit.INT8_LAYERS, ids=str)
    def test_int8_layer(self, case):
        checks_8bit.check_int8_layer(*case, "cpu")

    def test_int8_layer_in_pieces_through_cublas(self, monkeypatch):
        monkeypatch.setattr("mindiesd._cuda.support.architecture", lambda device: "sm_100")
        monkeypatch.setattr("mindiesd._cuda.kernels.linear._SUMS", 400)  # 17 rows, and then too few for it
        checks_8bit.check_int8_layer(torch.float16, 33, 40, 24, True, "cpu")

    def test_mxfp8_rounding(self):
        checks_8bit.check_mxfp8_rounding("cpu")

    @pytest.mark.parametrize("change", CHANGES)
    def test_mxfp8_tiles_a_weights_scales_once_and_sees_them_change(self, change, monkeypatch):
        given = []

        def multiply(x, weight, _, weight_tiles, **options):
            given.append(weight_tiles.view(torch.uint8))
            return torch.zeros(len(x), weight.shape[1], dtype=options["out_dtype"])

        torch.manual_seed(0)
        model, other = (torch.nn.Sequential(torch.nn.Linear(128, 16)) for _ in range(2))
        other[0].weight.data *= 8
        for each in (model, other):
            quantize(each, online_config=OnlineQuantConfig(quant_type="W8A8_MXFP8"))
        monkeypatch.setattr("mindiesd._cuda.support.architecture", lambda device: "sm_100")
        monkeypatch.setattr("mindiesd._cuda.linear.scaled_mm", multiply)

        def call():
            with AsOnCuda():
                model(torch.ones(3, 128))
            assert torch.equal(given[-1], as_cublas_tiles(model[0].weight.scale))

        call()
        call()
        assert given[0].data_ptr() == given[1].data_ptr()
        with torch.no_grad():
            CHANGES[change](model, other, call)
        call()
        assert not torch.equal(given[-1], given[0])


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
class TestBackward:
    @pytest.fixture(autouse=True)
    def after_the_cpus_forward_pass(self):
        """That one is quick, and rounds in its own way, as the Hopper kernel does."""
        with AsOnCuda("_backward"):
            yield

    @pytest.mark.parametrize(("name", "dtype"), GRADIENTS, ids=str)
    def test_case(self, name, dtype):
        gradient_checks.check_case(name, dtype, "cpu")

    @pytest.mark.parametrize(("name", "dtype"), MEANS, ids=str)
    def test_means(self, name, dtype):
        gradient_checks.check_means(name, dtype, "cpu")

    @pytest.mark.parametrize("check", gradient_checks.SINGLE_CHECKS, ids=lambda check: check.__name__)
    def test_single(self, check):
        check("cpu")

    @pytest.mark.parametrize("dtype", CHECKED_DTYPES, ids=str)
    def test_bad_entries(self, dtype):
        gradient_checks.check_bad_entries(dtype, "cpu")

    @pytest.mark.parametrize("dtype", CHECKED_DTYPES, ids=str)
    @pytest.mark.parametrize("operand", gradient_checks.OPERANDS)
    def test_a_nan_stays_in_its_blocks(self, operand, dtype):
        gradient_checks.check_a_nan_stays_in_its_blocks(operand, dtype, "cpu")
