"""The `jaxpet` command. Its options are declared apart from its work, so that `--help` imports little."""

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from jaxpet.cli import options

app = typer.Typer(
    help="Reconstruct PET images with JAX.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _add_command(settings: type) -> None:
    """A command that takes these options, and hands them to `run` in the module of its name."""
    name = settings.__name__.lower()

    @app.command(name)
    @functools.wraps(settings, updated=())
    def command(**given: Any) -> None:
        from jax.errors import JaxRuntimeError

        try:
            importlib.import_module(f"{__name__}.{name}").run(settings(**given))
        except (ValueError, OSError, MemoryError, JaxRuntimeError) as error:
            typer.echo(f"Error: {_with_options(str(error) or 'There is not enough memory.')}", err=True)
            sys.exit(1)


for _settings in (options.Demo, options.Info, options.Reconstruct):
    _add_command(_settings)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 for bad input or output, and with 2 for a mistyped command."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        app(arguments, prog_name="jaxpet")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(f"Warning: {_with_options(str(message))}", err=True)


def _with_options(message: str) -> str:
    """The library's message, with an option in place of each `keyword=` or `keyword=value` that has one."""

    def option(match: re.Match[str]) -> str:
        name, value = match[1], match[2] or ""
        if name not in options.Reconstruct.__annotations__:
            return match[0]
        flag = ("--no-" if value == "False" else "--") + name.replace("_", "-")
        return flag if value in ("", "True", "False") else f"`{flag} {value}`"

    message = re.sub(r"`[^`]+` \((--[\w-]+)(?: on the command line)?\)", r"\1", message)
    return re.sub(r"`(\w+)(?:=([^`]*))?`", option, message)
