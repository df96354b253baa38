"""What the commands that save a picture share."""

from pathlib import Path
from typing import Any

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def prepare(path: Path) -> None:
    """Check a picture's name, and let Matplotlib draw without a screen."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: the name gives no picture format. End it with {', '.join(_SUFFIXES)}.")
    import matplotlib  # Slow to import, and `--help` and `info` do not need it.

    matplotlib.use("agg")


def preview(scan: Any, title: str) -> Any:
    from jaxpet import plot

    # Matplotlib cannot draw the bytes of a name that is not UTF-8.
    return plot.overview(scan, title.encode(errors="replace").decode())


def save(figure: Any, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130, bbox_inches="tight")
    plt.close(figure)
