from .exception import ConfigError, ModelExecError, ModelInitError, ParametersInvalid, TorchError
from .log import logger, rank0_logger

__all__ = [
    "ConfigError",
    "ModelExecError",
    "ModelInitError",
    "ParametersInvalid",
    "TorchError",
    "logger",
    "rank0_logger",
]
