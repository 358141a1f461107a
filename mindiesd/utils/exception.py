"""The errors that the Python interface raises."""


class ParametersInvalid(ValueError):
    """An argument is wrong. The message names it, what was expected and what came."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = f"[MIE06E000001] Parameters invalid. {message}"

    def __str__(self) -> str:
        return self.message
