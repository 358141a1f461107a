"""The `mindiesd` command."""

import typer

from .bench import bench
from .check import check
from .compare import compare
from .info import info
from .ops import ops
from .options import Command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (info, ops, check, bench, compare):
    app.command(cls=Command)(command)


@app.callback()
def main() -> None:
    """Operators for diffusion transformers on Ascend NPU, CPU and CUDA."""
