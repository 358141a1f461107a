"""Process-wide settings, read at every compilation. The module's name is spelled as MindIE-SD spells it."""

import warnings
from dataclasses import dataclass
from os import PathLike

from ..utils import ConfigError


@dataclass(slots=True)
class FusionPatterns:
    """MindIE-SD has a flag per spelling. Here a fusion covers all its spellings, and any of its flags turns it off."""

    enable_rms_norm: bool = True
    enable_rope: bool = True
    enable_adalayernorm: bool = True
    enable_fast_gelu: bool = False  # it changes the function
    enable_mul_add: bool = True  # there is no such fusion here
    enable_wan_adalayernorm: bool = True
    enable_norm_out_adaln: bool = True
    enable_wan_rope: bool = True
    enable_minimax_h3_rope: bool = True
    enable_qwen_rope: bool = True
    enable_wan_residual_gate: bool = True
    enable_wan_rmsnorm: bool = True
    enable_minimax_h3_gate: bool = True
    enable_minimax_h3_adaln: bool = True
    enable_minimax_h3_swiglu: bool = True  # nor this one
    enable_minimax_h3_rmsnorm: bool = True
    enable_norm_rope_concat: bool = True


_RMS_NORM_FLAGS = ("rms_norm", "wan_rmsnorm", "minimax_h3_rmsnorm")
_ROPE_FLAGS = ("rope", "wan_rope", "minimax_h3_rope", "qwen_rope")
FLAGS = {
    "rms_norm": _RMS_NORM_FLAGS,
    "rope": _ROPE_FLAGS,
    "adaln": ("adalayernorm", "wan_adalayernorm", "norm_out_adaln", "minimax_h3_adaln"),
    "residual_gate_add": ("wan_residual_gate", "minimax_h3_gate"),
    "norm_rope_concat": ("norm_rope_concat", *_RMS_NORM_FLAGS, *_ROPE_FLAGS),
    "fast_gelu": ("fast_gelu",),
}


class CompilationConfig:
    """Assign to the class's attributes."""

    fusion_patterns: FusionPatterns = FusionPatterns()
    graph_log_url: str | PathLike[str] | None = None  # a folder for each graph before and after fusion
    enable_freezing: bool = True  # no effect: a weight that is baked in would silently miss later updates

    # ACL graph replay is not supported, so these must keep their values.
    aclgraph_only: bool = False
    aclgraph_with_compile: bool = False
    aclgraph_lazy_capture: bool = False
    aclgraph_max_entries: int = 0
    safe_output_mode: bool = True

    def __init__(self) -> None:
        raise RuntimeError("CompilationConfig cannot be instantiated: assign to its class attributes")


_KNOWN_NAMES = frozenset(vars(CompilationConfig))
_ACL_GRAPH_DEFAULTS = {n: v for n, v in vars(CompilationConfig).items() if n.startswith(("aclgraph_", "safe_output"))}


def enabled_fusions() -> frozenset[str]:
    """Raises ConfigError for a setting that cannot be honoured."""
    for name in vars(CompilationConfig).keys() - _KNOWN_NAMES:
        if not name.startswith("_"):
            warnings.warn(f"CompilationConfig has no setting {name!r}, so it is ignored", stacklevel=1)
    for name, default in _ACL_GRAPH_DEFAULTS.items():
        if (value := getattr(CompilationConfig, name)) != default:
            raise ConfigError(
                f"CompilationConfig.{name} must be {default}, got {value!r}: ACL graphs are not supported"
            )
    patterns = CompilationConfig.fusion_patterns
    if not isinstance(patterns, FusionPatterns):
        raise ConfigError(f"CompilationConfig.fusion_patterns must be a FusionPatterns, got {patterns!r}")
    for name in patterns.__slots__:
        if (value := getattr(patterns, name)) not in (True, False):
            raise ConfigError(f"CompilationConfig.fusion_patterns.{name} must be a bool, got {value!r}")
    return frozenset(name for name, flags in FLAGS.items() if all(getattr(patterns, f"enable_{f}") for f in flags))
