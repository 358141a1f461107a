import os
import runpy
import sys

import imageio
import numpy
import pytest
import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler, WanPipeline
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from .. import models
from ..helpers import ROOT, run


def run_wan_example(monkeypatch, *arguments):
    """In this process, because importing diffusers takes longer than the example."""
    monkeypatch.setattr(sys, "argv", ["wan_video.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/wan_video.py"), run_name="__main__")


def save_tiny_wan_2_2(folder):
    torch.manual_seed(0)
    vae = {"base_dim": 2, "z_dim": 4, "dim_mult": [1] * 4, "num_res_blocks": 0}
    text = UMT5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    WanPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁")], extra_ids=0),
        text_encoder=UMT5EncoderModel(text),
        vae=AutoencoderKLWan(**vae, latents_mean=[0.0] * 4, latents_std=[1.0] * 4),
        scheduler=FlowMatchEulerDiscreteScheduler(),
        transformer=models.wan(),
        transformer_2=models.wan(),
        boundary_ratio=0.3,
    ).save_pretrained(folder)


def test_wan_video(tmp_path, monkeypatch, capsys):
    save_tiny_wan_2_2(tmp_path / "wan")
    sizes = ("--height", 128, "--width", 128, "--frames", 17, "--steps", 2, "--min-tokens", 0)
    run_wan_example(monkeypatch, tmp_path / "wan", *sizes, "--output", tmp_path / "out", "--sparsity", 0.8)
    assert sorted(x.name for x in (tmp_path / "out").iterdir()) == ["comparison.png", "dense.mp4", "sparsity-0.8.mp4"]
    assert numpy.stack(imageio.v2.mimread(tmp_path / "out/sparsity-0.8.mp4")).shape == (17, 128, 128, 3)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[:4] for row in rows if row and "blocks.1.attn1" in row[0]] == [
        ["transformer.blocks.1.attn1", "320", "0", "2"],
        ["transformer_2.blocks.1.attn1", "320", "2", "0"],
    ]
    assert 30 < next(float(row[2]) for row in rows if row[:1] == ["sparsity=0.8,"]) < 200


def test_wan_video_without_a_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="Could not load"):
        run_wan_example(monkeypatch, tmp_path, "--output", tmp_path)


def test_torchrun():
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = run(sys.executable, *launch, ROOT / "examples/sequence_parallel.py", env=environment).stdout
    differences = {line.split(":")[0]: float(line.split()[-1]) for line in output.splitlines() if "ranks;" in line}
    assert differences == pytest.approx({"dense": 0, "sparse": 0}, abs=1e-5)
