"""Linear layers and attention in 8 bits, with MindIE-SD's interface."""

from ._pretrained import register_when_imported
from .config import OnlineQuantConfig, QuantConfig, TimestepPolicyConfig
from .mode import QuantAlgorithm
from .quantize import quantize
from .timestep import TimestepManager

__all__ = ["OnlineQuantConfig", "QuantAlgorithm", "QuantConfig", "TimestepManager", "TimestepPolicyConfig", "quantize"]

register_when_imported("diffusers", "diffusers.models.modeling_utils")
register_when_imported("transformers", "transformers.modeling_utils")
