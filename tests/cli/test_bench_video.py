"""`mindiesd bench accuracy` on video, with a tiny random encoder in place of the download."""

import shutil
import sys
import types

import pytest
import torch
import transformers

from mindiesd.bench import video
from mindiesd.bench.race import Unavailable

COMMAND = ("bench", "accuracy", "--device", "cpu", "--dtype", "float32", "--quick", "--rounds", "1", "--json")


@pytest.fixture(autouse=True)
def tiny_encoder(monkeypatch):
    def pretrained(name, dtype, **sizes):
        torch.manual_seed(0)
        layers = {"num_hidden_layers": 2, "pred_num_hidden_layers": 1, "initializer_range": 0.2}
        config = transformers.VJEPA2Config(hidden_size=48, num_attention_heads=4, **layers, **sizes)
        return transformers.VJEPA2Model(config).eval()

    monkeypatch.setattr(video, "pretrained", pretrained)
    monkeypatch.setattr(video, "LAYERS", range(2))


def test_a_clip_of_the_users_with_a_name_that_stays_text(mindiesd, tmp_path, monkeypatch):
    clip = shutil.copy(video.clip_path("carphone_pristine"), tmp_path / "my [b]$x_$ clip.mp4")
    curve, whole, rounded = mindiesd(*COMMAND, "--clip", clip, "--plot", tmp_path / "plot.svg")["results"]
    assert (curve["case"], whole["case"]) == (str(clip), f"{clip}-output")
    assert 0 < curve["errors"]["clustered 0.5"] < curve["errors"]["clustered 0.9"]
    assert 0 < whole["errors"]["plain 0.5"] < whole["errors"]["plain 0.8"]
    assert curve["errors"]["ada_bsa 0.9"] < 1e-5  # it caps only rows of ten blocks or more
    assert rounded["errors"]["bf16 0.0"] < 1e-5 < rounded["errors"]["mix 0.0"] < rounded["errors"]["fp8 0.0"]
    assert "[b]$x_$ clip" in (tmp_path / "plot.svg").read_text()


def test_sol_attn_gets_its_layout_and_its_head_size(mindiesd, monkeypatch):
    """Exact attention stands in for the peer, which is a large package, so any error is the wrapper's."""

    def sol_attn(q, k, v, scale, topk_ratio, key_order_from):
        assert (q.shape[3], topk_ratio) == (128, pytest.approx(0.1))
        return torch.einsum("bnqk,bknd->bqnd", (torch.einsum("bqnd,bknd->bnqk", q, k) * scale).softmax(3), v)

    monkeypatch.setitem(sys.modules, "comfy_kitchen", types.SimpleNamespace(sol_attn=sol_attn))
    monkeypatch.setattr(video, "activations", lambda *_: video.Activations([torch.randn(3, 1, 2, 400, 8)], None))
    (row,) = mindiesd(*COMMAND, "--case", "bikes-sol-attn")["results"]
    assert row["errors"]["Sol-Attn 0.9"] < 1e-5 < row["errors"]["clustered 0.9"]


def test_activations_are_cached_and_a_damaged_cache_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDIESD_CACHE_DIR", str(tmp_path))
    arguments = ("carphone_pristine", (2, 4, 4), torch.device("cpu"))
    first = video.activations(*arguments)
    (path,) = tmp_path.glob("activations/*")
    path.write_bytes(path.read_bytes()[:-9])
    torch.testing.assert_close(video.activations(*arguments), first)
    monkeypatch.delattr(video, "_record")
    torch.testing.assert_close(video.activations(*arguments), first)


def test_bad_clips_are_explained(tmp_path):
    (tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(Unavailable, match=r"cannot read .*notes\.mp4 as a video"):
        video.read_clip(tmp_path / "notes.mp4")
    with pytest.raises(Unavailable, match=r"at least 200 frames, but .* has 120"):
        video.read_clip("carphone_pristine", (100, 1, 1))
