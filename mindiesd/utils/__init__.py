from .exception import ParametersInvalid

__all__ = ["ParametersInvalid"]
