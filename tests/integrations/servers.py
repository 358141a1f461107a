"""Imports the real attention code of vllm-omni and SGLang, which `make servers` installs without their dependencies.

The rest of both servers, and vllm, are mocks. On the CUDA platforms, tensors stay on the CPU.
"""

import contextlib
import importlib
import os
import pkgutil
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from unittest import mock

import torch

from . import stand_ins

FOLDER, RUNTIME = Path(sys.prefix, "servers"), "sglang.multimodal_gen.runtime"
SCALE = 0.125  # of the NPU test's head size: vllm-omni's dense attention takes no other there
_SERVED = re.compile(r"(vllm|vllm_ascend|vllm_omni|sglang|sgl_kernel_npu)(\..*)?")
_REAL = re.compile(
    r"vllm_omni\.(plugins|platforms\.(interface|\w+\.platform)|diffusion\.(config|data|forward_context"
    r"|attention\.(layer|selector|parallel\.base|backends\.(abstract|registry|rainfusion_attn|flash_attn|sdpa|utils\.fa))))"
    r"|sglang\.(srt\.(environ|plugins\.hook_registry)|multimodal_gen\.(envs|configs\.attention_roles|runtime\.(platforms.*"
    r"|managers\.forward_context|layers\.attention\.(selector|backends\.(attention_backend|ascend_\w+|laser_attn|sdpa)))))"
)


class _Mocks:
    def find_spec(self, name, path=None, target=None):
        if not _SERVED.fullmatch(name):
            return None
        folder = FOLDER.joinpath(*name.split("."))
        if _REAL.fullmatch(name):
            return PathFinder.find_spec(name, [str(folder.parent)])
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def make(name):
            full = f"{module.__name__}.{name}"
            if name.startswith("__"):
                raise AttributeError(name)
            is_base = re.fullmatch(r"\w*Platform(Base)?", name)  # the real platforms derive from these
            value = importlib.import_module(full) if _REAL.fullmatch(full) else type(name, (), {}) if is_base else None
            return vars(module).setdefault(name, value or mock.MagicMock(name=full))

        module.__getattr__ = make


def load(name):
    return importlib.import_module(name)


@contextlib.contextmanager
def _importable(**variables):
    assert FOLDER.exists(), "run `make servers`"
    finders = mock.patch.object(sys, "meta_path", [_Mocks(), *sys.meta_path])
    with finders, mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            ours = ("mindiesd.integrations.sglang", "mindiesd.integrations.vllm_omni")
            for name in [x for x in sys.modules if _SERVED.fullmatch(x) or x in ours]:
                del sys.modules[name]


@contextlib.contextmanager
def vllm_omni(platform, **variables):
    """Starts as a worker does, which loads the plugins."""
    with _importable(**variables):
        load("vllm.envs").VLLM_PLUGINS = None
        load("vllm.utils.import_utils").resolve_obj_by_qualname = pkgutil.resolve_name
        load("vllm.model_executor.models.utils").extract_layer_index = lambda name: int(name.split(".")[1])
        load("vllm.config.utils").config = lambda cls=None, **options: cls or (lambda cls: cls)
        name = {"cuda": "CudaOmniPlatform", "npu": "NPUOmniPlatform"}[platform]
        cls = getattr(load(f"vllm_omni.platforms.{platform}.platform"), name)
        cls.get_device_capability = classmethod(lambda cls: None)
        cls.has_flash_attn_package = classmethod(lambda cls: True)
        load("vllm_omni.platforms").current_omni_platform = object.__new__(cls)
        kernels = load("vllm_omni.diffusion.attention.backends.utils.fa")
        kernels.HAS_FLASH_ATTN, kernels.flash_attn_func = True, stand_ins.flash_attn_func
        kernels.flash_attn_varlen_func = stand_ins.flash_attn_varlen_func
        load("vllm_omni.plugins").load_omni_general_plugins()
        yield


@contextlib.contextmanager
def sglang(platform, **variables):
    """Starts as a worker does. CUDA's is a GPU too old for flash attention, so dense attention is SDPA."""
    gpu = mock.patch.object(torch.cuda, "get_device_capability", return_value=(7, 5))
    with gpu, _importable(SGLANG_DIFFUSION_PLATFORM_OVERRIDE=platform, **variables):
        load("sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph").is_in_breakable_cuda_graph = bool
        load("sglang.multimodal_gen.third_party").pynvml.nvmlInit.side_effect = OSError
        load(f"{RUNTIME}.platforms.plugins").apply_plugin_hooks()
        yield


def omni_layer(prefix="blocks.1.attn", role="self", heads=2, size=32, **block_sparse):
    data, module = load("vllm_omni.diffusion.data"), load("vllm_omni.diffusion.attention.layer")
    attention = data.AttentionConfig(default={"backend": "RAINFUSION_ATTN", "block_sparse": block_sparse})
    parallel = mock.Mock(ring_degree=1, allgather_degree=1)
    config = mock.Mock(diffusion_attention_config=attention, parallel_config=parallel, diffusion_kv_cache_dtype=None)
    config.diffusion_kv_cache_skip_step_indices = config.diffusion_kv_cache_skip_layer_indices = None
    with load("vllm_omni.diffusion.config").set_current_diffusion_config(config):
        return module.Attention(heads, size, False, SCALE, prefix=prefix, role=role, skip_sequence_parallel=True)


@contextlib.contextmanager
def omni_request(step=None, total=None):
    module = load("vllm_omni.diffusion.forward_context")
    with module.override_forward_context(context := module.ForwardContext()):
        context.denoise_step_idx, context.total_denoise_steps = step, total
        yield context


def sglang_backend(size=32):
    chosen = load(f"{RUNTIME}.platforms").AttentionBackendEnum.ASCEND_SPARSE_ATTN
    selector = load(f"{RUNTIME}.layers.attention.selector")
    return selector.get_attn_backend(size, torch.bfloat16, selected_attention_backend=chosen)


def sglang_layer(heads=2, size=32, causal=False, **options):
    cls = sglang_backend(size).get_impl_cls()
    return cls(num_heads=heads, head_size=size, causal=causal, softmax_scale=SCALE, prefix="attn.impl", **options)


@contextlib.contextmanager
def sglang_step(step, batch=None, **options):
    metadata = sglang_backend().get_builder_cls()().build(current_timestep=step, **{"skip_first_steps": 0} | options)
    with load(f"{RUNTIME}.managers.forward_context").set_forward_context(step, metadata, batch):
        yield metadata
