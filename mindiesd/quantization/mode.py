"""The names of the algorithms."""

from enum import Enum

__all__ = ["QuantAlgorithm"]


class QuantAlgorithm(str, Enum):
    """All of MindIE-SD's names, so that programs can mention them. `quantize` refuses those that it lacks."""

    # Supported for linear layers, and for attention
    W8A8_DYNAMIC = "W8A8_DYNAMIC"
    W8A8_MXFP8 = "W8A8_MXFP8"
    FP8_DYNAMIC = "FP8_DYNAMIC"
    # In `fallback_layers` these mean "leave alone" and W8A8_DYNAMIC
    W16A16 = "W16A16"
    W8A8 = "W8A8"
    # Refused
    INT8 = "INT8"
    MIXED_PERCISION = "MIXED_PERCISION"
    MXFP4_DYNAMIC = "MXFP4_DYNAMIC"
    MXFP8_DYNAMIC = "MXFP8_DYNAMIC"
    NO_QUANT = "NO_QUANT"
    W4A4_DYNAMIC = "W4A4_DYNAMIC"
    W4A4_MXFP4_DUALSCALE = "W4A4_MXFP4_DUALSCALE"
    W4A4_MXFP4_DYNAMIC = "W4A4_MXFP4"
    W4A4_MXFP4_SVD = "W4A4_MXFP4_SVD"
    W4A8 = "W4A8"
    W4A8_AWQ = "W4A8_AWQ"
    W4A16 = "W4A16"
    W4A16_AWQ = "W4A16_AWQ"
    W4A16_GPTQ = "W4A16_GPTQ"
    W8A8_PER_CHANNEL = "W8A8_PER_CHANNEL"
    W8A8_PER_CHANNEL_PER_TENSOR = "W8A8_PER_CHANNEL_PER_TENSOR"
    W8A8_PER_CHANNEL_PER_TOKEN = "W8A8_PER_CHANNEL_PER_TOKEN"
    W8A8_PER_TENSOR = "W8A8_PER_TENSOR"
    W8A8_PER_TENSOR_PER_TOKEN = "W8A8_PER_TENSOR_PER_TOKEN"
    W8A8_TIMESTEP = "W8A8_TIMESTEP"
    W8A16 = "W8A16"
    W8A16_GPTQ = "W8A16_GPTQ"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "QuantAlgorithm | None":
        name = value.strip().upper() if isinstance(value, str) else None
        return next((member for member in cls if name in (member.name, member.value)), None)


FOR_LINEAR = (QuantAlgorithm.W8A8_DYNAMIC, QuantAlgorithm.W8A8_MXFP8)
FOR_ATTENTION = (QuantAlgorithm.FP8_DYNAMIC,)
