"""The errors that the Python interface raises, with MindIE-SD's codes."""


class _CodedError(Exception):
    prefix = ""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = f"{self.prefix} {message}"

    def __str__(self) -> str:
        return self.message


class ParametersInvalid(_CodedError, ValueError):
    """An argument is wrong. The message names it, what was expected and what came."""

    prefix = "[MIE06E000001] Parameters invalid."


class ConfigError(_CodedError):
    prefix = "[MIE06E000002] Config parameter err."


class TorchError(_CodedError):
    prefix = "[MIE06E000003] Torch exec err."


class ModelInitError(_CodedError):
    prefix = "[MIE06E000004] Model init err."


class ModelExecError(_CodedError):
    prefix = "[MIE06E000005] Model exec err."
