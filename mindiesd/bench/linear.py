"""The int8 layer beside float layers and torchao's, and what quantising costs a real model in accuracy."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import OnlineQuantConfig, ParametersInvalid, quantize
from .._native.loader import native
from . import images
from .packages import need, pretrained
from .race import Case, DeviceDraw, Race, Run, Setting
from .timing import OURS

_ON_CPU = 8190, 1536, 8960  # tokens, width and hidden width: a quarter of Wan 1.3B's sequence at 480p
_ON_ACCELERATORS = 75600, 5120, 13824  # Wan 14B at 720p
_INDUCTOR_OPTIONS = {"plain": {}, "frozen": {"freezing": True}, "tuned": {"freezing": True, "max_autotune": True}}
_GRID = 37  # of patches, as DINOv2 was trained


def _quantized(model: nn.Module, algorithm: str, dtype: torch.dtype) -> nn.Module:
    return quantize(copy.deepcopy(model), online_config=OnlineQuantConfig(algorithm)).to(dtype)


def _with_torchao(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    torchao, model = need("torchao.quantization", "torchao"), copy.deepcopy(model).to(dtype)
    torchao.quantize_(model, torchao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return model


def _float_dtypes(setting: Setting) -> dict[str, torch.dtype]:
    # With AVX2, a product in 16 bits takes minutes.
    is_old_cpu = setting.device.type == "cpu" and native.facts.instruction_set() in ("avx2", "sse2")
    return {"float32": torch.float32} | ({} if is_old_cpu else {"bfloat16": torch.bfloat16})


def _inference(model: Any, x: Tensor) -> Run:
    return torch.no_grad()(lambda: model(x))


def _bytes_of(model: nn.Module) -> int:
    return sum(x.nbytes for x in model.state_dict().values())


def _layer_race(tokens: int, inputs: int, outputs: int, setting: Setting) -> Race:
    x, layer = DeviceDraw(setting)(tokens, inputs), nn.Linear(inputs, outputs, device=setting.device)
    ours = _quantized(layer, "W8A8_DYNAMIC", setting.dtype)
    race = Race(_inference(ours, x), facts={"weight memory over bfloat16's": _bytes_of(ours) / (_bytes_of(layer) / 2)})
    for name, dtype in _float_dtypes(setting).items():
        race.peers[f"{name} nn.Linear"] = _inference(copy.deepcopy(layer).to(dtype), x.to(dtype))
    if setting.can_compile:
        race.variants["ours, compiled"] = _inference(torch.compile(ours, dynamic=False), x)
        race.peers["torchao"] = _inference(_with_torchao(layer, setting.dtype), x)
        for name, options in _INDUCTOR_OPTIONS.items():
            compiled = torch.compile(_with_torchao(layer, setting.dtype), dynamic=False, options=dict(options))
            race.peers[f"torchao, compiled#{name}"] = _inference(compiled, x)
    return race


def _model_race(setting: Setting) -> Race:
    """Every linear layer of DINOv2-small, for four photographs. The error is relative to the float32 model's output."""
    model = pretrained(images.MODEL).to(setting.device)
    pixels = torch.cat([images.photograph(name, _GRID) for name in images.PHOTOGRAPHS]).to(setting.device)
    pixels = (pixels - 0.45) / 0.225
    x = pixels.to(setting.dtype)
    race = Race(_inference(_quantized(model, "W8A8_DYNAMIC", setting.dtype), x))
    for name, dtype in _float_dtypes(setting).items():
        race.alternatives[name] = _inference(copy.deepcopy(model).to(dtype), pixels.to(dtype))
    if setting.device.type != "npu":
        race.alternatives["torchao"] = _inference(_with_torchao(model, setting.dtype), x)
    with contextlib.suppress(ParametersInvalid):  # an NPU without FP8
        race.variants["W8A8_MXFP8"] = _inference(_quantized(model, "W8A8_MXFP8", setting.dtype), x)
    outputs = {name: run()[0] for name, run in ({OURS: race.ours} | race.alternatives | race.variants).items()}
    exact = outputs.pop("float32")
    race.errors = {name: ((out - exact).norm() / exact.norm()).item() for name, out in outputs.items()}
    return race


def cases(setting: Setting) -> Iterator[Case]:
    if setting.quick:
        yield Case("quick", partial(_layer_race, 32, 64, 48, setting))
        return
    tokens, width, hidden = _ON_CPU if setting.device.type == "cpu" else _ON_ACCELERATORS
    for name, inputs, outputs in (("attention", width, width), ("up", width, hidden), ("down", hidden, width)):
        yield Case(name, partial(_layer_race, tokens, inputs, outputs, setting), name == "attention")
    yield Case("dinov2", partial(_model_race, setting), by_default=False)
