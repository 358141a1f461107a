"""The `mindiesd` command."""

import typer

from .compare import compare
from .info import info

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(info)
app.command()(compare)


@app.callback()
def main() -> None:
    """Operators for diffusion transformers on Ascend NPU, CPU and CUDA."""
