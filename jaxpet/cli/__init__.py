"""The `jaxpet` command: one file for each subcommand."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer
from jax.errors import JaxRuntimeError

from jaxpet.cli.demo import demo
from jaxpet.cli.info import info
from jaxpet.cli.reconstruct import reconstruct

app = typer.Typer(
    help="Reconstruct PET images with JAX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (demo, info, reconstruct):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 for bad input or output, and with 2 for a mistyped command."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="jaxpet")
        except (ValueError, OSError, MemoryError, JaxRuntimeError) as error:
            typer.echo(f"Error: {error}", err=True)
            sys.exit(1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(f"Warning: {message}", err=True)
