"""The plugins, loaded by the real vllm-omni and SGLang through our entry points."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import mindiesd_plugins
from mindiesd.integrations import _servers
from mindiesd.integrations.sparsify import layer as layer_module

from ..helpers import ROOT, run_python
from . import servers
from .servers import SCALE, load, omni_layer, omni_request, sglang_layer, sglang_step
from .stand_ins import exact

pytestmark = pytest.mark.usefixtures("no_gradients")
ON = {"MINDIESD_SERVER_ATTENTION": "clustered", "MINDIESD_TEXT_TOKENS": "100"}
TOKENS, TEXT = 2200, 100


def operands(tokens=TOKENS, heads=2, size=32):
    return torch.randn(3, 1, tokens, heads, size, generator=torch.Generator().manual_seed(0)).unbind()


def exact_rows(out, q, k, v):
    """Tells for each query whether its result is that of dense attention."""
    return (out - exact(q, k, v, SCALE)).abs().amax((0, 2, 3)) < 1e-5


def assert_only_exact(rows, *spans):
    """The block in which text ends may hold a few more exact tokens."""
    assert all(rows[span].all() for span in spans)
    assert rows.sum() <= sum(len(rows[span]) for span in spans) + 128


@pytest.fixture
def orders_found():
    with mock.patch.object(layer_module, "find_order", wraps=layer_module.find_order) as find:
        yield find


def test_without_the_variable_nothing_is_imported():
    code = "import sys, mindiesd_plugins as p; p.sglang(); p.vllm_omni(); print(*sys.modules)"
    assert not {"mindiesd", "torch"} & set(run_python(code, cwd=ROOT).stdout.split())


def test_without_the_variable_the_servers_are_unchanged():
    with servers.vllm_omni("cuda"), pytest.raises(ValueError, match="runs on npu only"):
        omni_layer()
    with servers.sglang("cuda"), pytest.raises(ValueError, match="Invalid attention backend"):
        sglang_layer()


def test_a_wrong_variable(monkeypatch):
    monkeypatch.setenv("MINDIESD_SERVER_ATTENTION", "1")
    monkeypatch.setenv("MINDIESD_TEXT_TOKENS", "-1")
    with pytest.raises(ValueError, match="MINDIESD_SERVER_ATTENTION must be 'clustered' or empty, got '1'"):
        mindiesd_plugins.sglang()
    with pytest.raises(ValueError, match="MINDIESD_TEXT_TOKENS must be a number of tokens, got '-1'"):
        _servers.text_at_either_end()


class TestVllmOmni:
    @pytest.fixture(scope="class")
    @staticmethod
    def types():
        with servers.vllm_omni("cuda", **ON):
            yield load("vllm_omni.diffusion.attention.backends.abstract")

    def test_without_a_grid_both_ends_are_exact(self, types):
        q, k, v = operands()
        assert_only_exact(exact_rows(omni_layer()(q, k, v), q, k, v), slice(TEXT), slice(-TEXT, None))

    @pytest.mark.parametrize(
        ("settings", "step", "is_sparse"),
        [
            ({"start_step": 2, "end_step": 1}, (1, 4), False),
            ({"start_step": 2, "end_step": 1}, (2, 4), True),
            ({"start_step": 2, "end_step": 1}, (3, 4), False),
            ({"start_step": 2}, (2, None), True),
            ({"start_step": 2}, (None, None), False),
            ({"end_step": 1}, (2, None), False),
            ({"skip_layers": "0-1"}, (2, 4), False),
            ({"role": "cross"}, (2, 4), False),
        ],
    )
    def test_what_stays_dense(self, types, settings, step, is_sparse):
        layer = omni_layer(heads=1, **settings)
        with omni_request(*step), mock.patch.object(layer.attention.dense_fallback, "forward_cuda") as dense:
            assert (layer(*operands(heads=1)) is dense.return_value) != is_sparse

    def test_audio_between_clips_is_exact_and_padding_is_unseen(self, types):
        spans = types.VideoTokenSpan(1250, (1, 30, 30), "target"), types.VideoTokenSpan(50, (1, 25, 40), "reference")
        layout = types.VideoTokenLayout(used_len=TOKENS, video_spans=spans)
        q, k, v = operands(TOKENS + 40)
        v[:, TOKENS:] = torch.nan
        out = omni_layer()(q, k, v, types.AttentionMetadata(video_layout=layout, extra={"valid_kv_length": TOKENS}))
        rows = exact_rows(*(x[:, :TOKENS] for x in (out, q, k, v)))
        assert_only_exact(rows, slice(50), slice(1050, 1250), slice(2150, None))
        assert out.shape == q.shape
        assert out.isfinite().all()

    def test_a_padding_mask_and_the_text_of_ulysses(self, types):
        q, k, v = operands(TOKENS + 40)
        mask = torch.arange(TOKENS + 40)[None] < TOKENS
        metadata = types.AttentionMetadata(attn_mask=mask, joint_query=q[:, -340:], joint_strategy="rear")
        out = omni_layer()(q, k, v, metadata)
        assert_only_exact(exact_rows(out, q, k[:, :TOKENS], v[:, :TOKENS]), slice(-340, None))

    def test_packed_samples_stay_apart(self, types):
        q, k, v = operands(TOKENS + 40)
        offsets = torch.tensor([0, 40, TOKENS + 40])
        out = omni_layer()(q, k, v, types.AttentionMetadata(extra={"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}))
        assert exact_rows(*(x[:, :40] for x in (out, q, k, v))).all()
        assert_only_exact(exact_rows(*(x[:, 40:] for x in (out, q, k, v))), slice(TEXT), slice(-TEXT, None))

    def test_orders_are_kept_for_each_branch_and_end_with_the_request(self, types, orders_found):
        layers, inputs = [omni_layer(heads=1), omni_layer("blocks.2.attn", heads=1)], operands(heads=1)
        for request in (1, 2):
            with omni_request() as context:
                for context.denoise_step_idx in range(2):
                    for layer in layers * 2:
                        layer(*inputs)
            assert orders_found.call_count == 4 * request
        kept = weakref.ref(_servers.Request.kept_in(vars(context)))
        del context
        gc.collect()
        assert kept() is None

    @pytest.mark.filterwarnings("ignore:this device has no 8-bit")
    def test_precision_and_compiling(self, types):
        layer, inputs = omni_layer(), operands()
        out = layer(*inputs)
        assert 1e-4 < (omni_layer(precision="mix")(*inputs) - out).norm() / out.norm() < 0.1
        assert torch.equal(torch.compile(layer.attention.forward, backend="eager")(*inputs), out)


class TestSglang:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def server():
        with servers.sglang("cuda", **ON):
            yield

    @pytest.mark.parametrize(
        ("options", "spans"),
        [
            ({}, [slice(TEXT), slice(-TEXT, None)]),
            ({"raw_latent_shape": (1, 16, 22, 20, 20), "patch_size": (1, 2, 2)}, []),
            ({"raw_latent_shape": (1, 16, 22, 20, 20)}, [slice(TEXT), slice(-TEXT, None)]),
            ({"raw_latent_shape": (1, 2141, 64), "patch_size": (2, 2, 2)}, [slice(59), slice(-59, None)]),
            ({"raw_latent_shape": (1, 16, 19, 20, 20), "patch_size": (1, 2, 2), "txt_len": 300}, [slice(300)]),
            ({"video_spans": [{"start": 0, "latent_shape": [19, 10, 10]}]}, [slice(1900, None)]),
        ],
    )
    def test_text_is_exact(self, options, spans):
        q, k, v = operands()
        with sglang_step(0, **options) as metadata:
            assert_only_exact(exact_rows(sglang_layer().forward(q, k, v, metadata), q, k, v), *spans)

    def test_steps_and_kept_orders(self, orders_found):
        layer, (q, k, v), batch, dense = sglang_layer(heads=1), operands(heads=1), SimpleNamespace(extra={}), []
        for step in range(4):
            with sglang_step(step, batch, skip_first_steps=1, skip_last_steps=1, num_steps=4) as metadata:
                outs = [layer.forward(q, k, v, metadata) for _ in ("positive", "negative")]
            dense.append(bool(exact_rows(outs[1], q, k, v).all()))
        assert dense == [True, False, False, True]
        assert orders_found.call_count == 2
        assert list(batch.extra) == [load(f"{servers.RUNTIME}.managers.forward_context").DENOISING_LOOP_STATE]

    def test_packed_samples_stay_apart(self):
        q, k, v = operands(TOKENS + 40)
        with sglang_step(0):
            offsets = torch.tensor([0, 40, TOKENS + 40])
            out = sglang_layer().forward_varlen(q[0], k[0], v[0], cu_seqlens=offsets, max_seqlen=TOKENS)[None]
        assert exact_rows(*(x[:, :40] for x in (out, q, k, v))).all()
        assert_only_exact(exact_rows(*(x[:, 40:] for x in (out, q, k, v))), slice(TEXT), slice(-TEXT, None))

    def test_causal_attention_stays_dense(self):
        q, k, v = operands()
        with sglang_step(0) as metadata:
            torch.testing.assert_close(sglang_layer(causal=True).forward(q, k, v, metadata)[:, 0], v[:, 0])

    @pytest.mark.parametrize(("name", "value"), [("sparse_type", "rf_v3"), ("precision", "mxfp4")])
    def test_options_that_it_lacks(self, name, value):
        with pytest.raises(ValueError, match=f"{name} must be .*{value}"), sglang_step(0, **{name: value}) as metadata:
            sglang_layer().forward(*operands(), metadata)
