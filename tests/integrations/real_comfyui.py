"""Runs the node in a ComfyUI checkout, on the CPU, with tiny Wan, HunyuanVideo and LTX models of random weights."""

# ruff: noqa: C408
import asyncio
import functools
import importlib
import json
import logging
import sys
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import torch

WORKFLOW = Path(__file__).parents[2] / "examples/comfyui_wan.json"
NODE, STEPS, TEXT, WORDS = "MindieSDSparseAttention", 5, 24, 17
DEFAULTS = {"sparsity": 0.8, "start_percent": 0.2, "end_percent": 1.0, "dense_layers": "0", "min_tokens": 2048}
# Each has two layers of self-attention over 2,304 video tokens.
MODELS = {
    "WAN21_T2V": (
        (1, 16, 4, 48, 48),
        dict(image_model="wan2.1", model_type="t2v", dim=64, ffn_dim=64, num_heads=2, num_layers=2, text_dim=32),
    ),
    "HunyuanVideo": (
        (1, 16, 4, 48, 48),
        dict(
            image_model="hunyuan_video", in_channels=16, out_channels=16, vec_in_dim=8, context_in_dim=32,
            hidden_size=64, mlp_ratio=1.0, num_heads=2, depth=1, depth_single_blocks=1, axes_dim=[8, 12, 12], theta=256,
            patch_size=[1, 2, 2], qkv_bias=True, guidance_embed=False, byt5=False, meanflow=False,
        ),
    ),
    "LTXV": (
        (1, 128, 4, 24, 24),
        dict(
            image_model="ltxv", num_layers=2, attention_head_dim=32, num_attention_heads=2, cross_attention_dim=64,
            caption_channels=32,
        ),
    ),
}  # fmt: skip


def start(checkout):
    """Returns ComfyUI's table of nodes, after it has loaded ours from the file that the docs describe."""
    if not (checkout / "comfy/samplers.py").exists():
        sys.exit(f"COMFYUI must be the path of a ComfyUI checkout, got '{checkout}'")
    sys.path.insert(0, str(checkout))
    sys.modules["torch_npu"] = None
    importlib.import_module("transformers").CLIPTokenizer  # noqa: B018  It must look for torchvision before the mock.
    for name in ("torchvision", "torchvision.transforms", "torchaudio"):  # no model here needs them
        sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())
    importlib.import_module("comfy.cli_args").args.cpu = True
    importlib.import_module("utils.install_util")  # as main.py does, before `nodes` hides that package
    nodes = importlib.import_module("nodes")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mindiesd_nodes.py")
        path.write_text("from mindiesd.integrations.comfyui import *\n")
        assert asyncio.run(nodes.load_custom_node(str(path)))
    for name in ("hunyuan", "model_advanced", "images"):
        assert asyncio.run(nodes.load_custom_node(str(checkout / f"comfy_extras/nodes_{name}.py")))
    return nodes.NODE_CLASS_MAPPINGS


def check_workflow(nodes):
    workflow = json.loads(WORKFLOW.read_text())
    for node in workflow.values():
        assert set(node["inputs"]) == set(nodes[node["class_type"]].INPUT_TYPES()["required"]), node
        for name, link in node["inputs"].items():
            if isinstance(link, list):
                source = nodes[workflow[link[0]]["class_type"]]
                assert source.RETURN_TYPES[link[1]] == nodes[node["class_type"]].INPUT_TYPES()["required"][name][0]


def check_text(attend, kernel, *args, **kwargs):
    out = attend(kernel, *args, **kwargs)
    torch.testing.assert_close(out[:, -TEXT:], kernel(*args, **kwargs)[:, -TEXT:], atol=1e-5, rtol=0)
    return out


def check_model(nodes, name):
    import comfy.model_patcher
    import comfy.supported_models

    torch.manual_seed(0)
    shape, settings = MODELS[name]
    config, cpu = getattr(comfy.supported_models, name)(settings), torch.device("cpu")
    config.set_inference_dtype(torch.float32, None)
    base = config.get_model({}, device=cpu)
    for own, x in base.diffusion_model.named_parameters():
        x.data = (
            torch.ones(x.shape) if x.dim() == 1 and "bias" not in own else torch.randn(x.shape) / x[0].numel() ** 0.5
        )
    model, text = comfy.model_patcher.ModelPatcher(base, cpu, cpu), torch.randn(2, 1, TEXT, 32)
    extras = {} if name == "WAN21_T2V" else {"attention_mask": (torch.arange(TEXT) < WORDS).long()[None]}
    extras["pooled_output"] = torch.randn(1, 8)

    def sample(model, sampler="euler", text=text):
        # HunyuanVideo takes a mask for one sample only.
        cfg, prompts = 1.0 if name == "HunyuanVideo" else 3.0, ([[x, extras]] for x in text)
        latent = {"samples": torch.zeros(shape)}
        return nodes["KSampler"]().sample(model, 0, STEPS, cfg, sampler, "simple", *prompts, latent)[0]["samples"]

    def sparse(model=model, **changes):
        return nodes[NODE]().patch(model, **DEFAULTS | changes)[0]

    def error(x):
        return float((x - dense).norm() / dense.norm())

    dense, log = sample(model), BufferingHandler(100)
    logging.getLogger("mindiesd").addHandler(log)
    result = sample(sparse())
    (record,) = log.buffer
    first, second = (x for x in record.args[0].layers if x.name.startswith("self"))
    assert (first.sparse_calls, first.reason) == (0, "dense_layers")
    assert second.sparse_calls == (STEPS - 1) * second.dense_calls > 0
    assert second.kept < 0.7
    assert 1e-5 < error(result) < 0.1
    assert error(sample(sparse(sparsity=0.0))) < 1e-5
    assert torch.equal(sample(model), dense)
    if name == "HunyuanVideo":
        other = text.clone()
        other[:, :, -2:] += torch.tensor([[5.0], [-5.0]])  # the model itself reads the mean of the text
        assert error(sample(sparse(sparsity=0.0), text=other)) < 1e-5, "padding must not be seen"
        ours = sys.modules["mindiesd.integrations.comfyui"]
        with mock.patch.object(ours, "_attend", functools.partial(check_text, ours._attend)):
            sample(sparse())
    if name == "WAN21_T2V":
        assert torch.equal(sample(sparse(), "heun"), sample(sparse(sparse(sparsity=0.3)), "heun"))
        compiled = sparse()
        importlib.import_module("comfy_api.torch_helpers").set_torch_compile_wrapper(compiled, "eager")
        assert (sample(compiled) - result).abs().max() < 1e-4
    print(f"{name}: {error(result):.4f} from dense\n{record.args[0]}\n")


if __name__ == "__main__":
    logging.getLogger("mindiesd").setLevel(logging.INFO)
    logging.getLogger("mindiesd").propagate = False
    table = start(Path(sys.argv[1]).resolve())
    check_workflow(table)
    with torch.inference_mode():
        for model_name in MODELS:
            check_model(table, model_name)
