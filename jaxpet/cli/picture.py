"""What the commands that save a picture share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def prepare(path: Path) -> None:
    """Check a picture's name, and let Matplotlib draw without a screen."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: the name gives no picture format. End it with {', '.join(_SUFFIXES)}.")
    import matplotlib  # Slow to import, and `--help` and `info` do not need it.

    matplotlib.use("agg")


def save(figure: "Figure", path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130)
    plt.close(figure)
