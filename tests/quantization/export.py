"""Has Huawei's exporter write the folders in `exported/`, with its own simulation of each layer.

They were made on a CPU with msmodelslim 26.1.0, which the tests do not need: `python -m tests.quantization.export`.
"""

import copy
import tempfile
from pathlib import Path

import torch
from msmodelslim.core.base.protocol import ProcessRequest
from msmodelslim.core.const import DeviceType
from msmodelslim.core.context import ContextFactory, ContextManager
from msmodelslim.core.quant_service.modelslim_v1.save.mindie_format import MindIEFormatConfig
from msmodelslim.core.runner.layer_wise_runner import LayerWiseRunner
from msmodelslim.core.runner.pipeline_interface import PipelineInterface
from msmodelslim.ir import AutoFakeQuantLinear
from msmodelslim.ir.non_fusion_smooth_quant_ir import NonFusionSmoothQuantHookIR
from msmodelslim.processor import AutoProcessorConfig
from msmodelslim.processor.quant.fa3.interface import FA3QuantAdapterInterface, FA3QuantPlaceHolder
from msmodelslim.processor.quarot.online_quarot.online_quarot_interface import OnlineQuaRotInterface
from safetensors.torch import save_file

from .toys import Toy, simulated_input, tokens

FOLDER = Path(__file__).parent / "exported"


class Adapter(PipelineInterface, OnlineQuaRotInterface, FA3QuantAdapterInterface):
    model_type, model_path, trust_remote_code = "toy", Path(tempfile.mkdtemp()), False
    init_model = None

    def enable_kv_cache(self, model, need_kv_cache):
        pass

    def handle_dataset(self, dataset, device=None):
        return dataset

    def generate_model_visit(self, model):
        yield ProcessRequest("blocks.0", model.blocks[0], (), {})

    def generate_model_forward(self, model, inputs):
        yield ProcessRequest("blocks.0", model.blocks[0], (inputs,), {})

    def get_online_rotation_configs(self, model=None):
        attention = model.blocks[0].self_attn
        attention.q_rot, attention.k_rot = torch.nn.Identity(), torch.nn.Identity()
        config = self.RotationConfig(
            rotation_type="replace", rotation_size=attention.head_dim, rotation_mode=self.QuaRotMode.HADAMARD
        )
        return {f"blocks.0.self_attn.{name}": config for name in ("q_rot", "k_rot")}

    def inject_fa3_placeholders(self, root_name, root_module, should_inject):
        for name in "qkv":
            root_module.self_attn.register_module(f"fa3_{name}", FA3QuantPlaceHolder())


def scheme(dtype, scope):
    return {"dtype": dtype, "scope": scope, "symmetric": True, "method": "minmax"}


def int8(*include):
    qconfig = {"act": scheme("int8", "per_token"), "weight": scheme("int8", "per_channel")}
    return {"type": "linear_quant", "qconfig": qconfig, "include": list(include)}


def mxfp8(*include):
    qconfig = dict.fromkeys(("act", "weight"), scheme("mxfp8", "per_block"))
    return {"type": "linear_quant", "qconfig": qconfig, "include": list(include)}


def smooth(layer):
    scales = torch.linspace(0.3, 3, layer.in_features)
    layer.weight.data *= scales
    hook = NonFusionSmoothQuantHookIR(scales)
    hook.set_hook_handle(layer.register_forward_pre_hook(hook))


def run(model, steps, *savers):
    runner = LayerWiseRunner(Adapter(), offload_device="cpu")
    with ContextManager(ctx=ContextFactory().create()):
        for config in (*map(AutoProcessorConfig.model_validate, steps), *savers):
            runner.add_processor(config)
        runner.run(model, [tokens(dtype=torch.float32)], DeviceType.CPU)
    return model


@torch.no_grad()
def export(name, model, steps, part_file_size):
    (folder := FOLDER / name).mkdir(parents=True)
    simulated = {
        path: layer(simulated_input(inner.weight, "MX" in type(inner).__name__))
        for path, layer in run(copy.deepcopy(model), steps).named_modules()
        if isinstance(inner := getattr(layer, "wrapped_module", layer), AutoFakeQuantLinear) and "wrapped" not in path
    }
    save_file(simulated, FOLDER / f"{name}_outputs.safetensors")
    run(model, steps, MindIEFormatConfig(save_directory=str(folder), part_file_size=part_file_size))


if __name__ == "__main__":
    smoothed = Toy(torch.float32)
    smooth(smoothed.blocks[0].up)
    export("int8", smoothed, [int8("blocks.*")], part_file_size=4)
    attention = [{"type": "online_quarot"}, {"type": "fa3_quant", "qconfig": scheme("fp8_e4m3", "per_token")}]
    export("mixed", Toy(torch.float32), [int8("*.up"), mxfp8("*.self_attn.?", "*.down"), *attention], part_file_size=0)
