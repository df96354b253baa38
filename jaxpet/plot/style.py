"""What the plots share: the figure, the colour scale and the look of a line plot."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from jaxpet._checks import positive_number

# Negative values beyond this share of the positive ones are more than an estimate's undershoot.
_SIGNED_SHARE = 0.25

Where = Axes | Sequence[Axes] | np.ndarray | None


class _ShownOnce(Figure):
    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        # A notebook shows a cell's value, and then every figure that is still open.
        if "inline" in matplotlib.get_backend():
            plt.close(self)
        return {}


def panels(
    ax: Where, rows: int, columns: int, size: tuple[float, float], layout: str = "constrained", **options: Any
) -> tuple[Figure, np.ndarray]:
    """A figure and its 2D array of axes: the caller's `ax`, or new ones in a figure of `size` inches.

    `options` go to `Figure.subplots`.
    """
    if ax is not None:
        axes = np.array(ax, object, ndmin=2)
        if axes.size == 0 or not all(isinstance(panel, Axes) for panel in axes.flat):
            raise TypeError("`ax` must be Matplotlib axes, one or several, as `plt.subplots` returns them.")
        return axes.flat[0].figure.figure, axes
    figure = plt.figure(figsize=size, layout=layout, FigureClass=_ShownOnce)
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def check_room(axes: np.ndarray, needed: int, of_what: str) -> None:
    if axes.size < needed:
        raise ValueError(f"`ax` has {axes.size} axes for {needed} {of_what}. Give one for each.")


def add_title(title: str | None, axes: np.ndarray, is_own_figure: bool) -> None:
    """Over the figure, or over the first panel if the figure is the caller's."""
    first = axes.flat[0]
    if title and is_own_figure:
        first.figure.suptitle(title, parse_math=False)
    elif title:
        first.set_title(f"{title}\n{first.get_title()}".strip(), parse_math=False)


def tidy(axes: Axes, xlabel: str, ylabel: str) -> None:
    """Label a line plot, and give it a light grid in place of a box."""
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


class ColourScale:
    """One scale for several pictures: from 0, or symmetric about 0 if they are clearly signed.

    A few outliers, as at the edge of a noisy reconstruction, do not set its top. The bar's arrows mark them.
    """

    def __init__(
        self, pictures: Sequence[np.ndarray], vmax: float | None, cmap: str | None, differences: bool = False
    ) -> None:
        finite = [picture[np.isfinite(picture) & (picture != 0)] for picture in pictures]
        finite = [values for values in finite if values.size] or [np.zeros(1)]
        low = min(np.quantile(values, 0.002, method="lower") for values in finite)
        high = max(np.quantile(values, 0.998, method="higher") for values in finite)
        self.is_signed = signed = low < 0 if differences else -low > _SIGNED_SHARE * high
        top = float(max(high, -low) or 1) if vmax is None else positive_number("vmax", vmax)
        self.norm = Normalize(-top if signed else 0, top)
        colours = matplotlib.colormaps[cmap or ("RdBu_r" if signed else "inferno")]
        self.cmap = colours.with_extremes(bad="limegreen")
        under = any(values.min() < self.norm.vmin for values in finite)
        over = any(values.max() > top for values in finite)
        self.extend = ("neither", "min", "max", "both")[under + 2 * over]

    def add_bar(self, axes: np.ndarray) -> None:
        """Draw the scale beside a 2D array of axes."""
        colours = ScalarMappable(self.norm, self.cmap)
        figure = axes.flat[0].figure
        bar = figure.colorbar(colours, ax=axes, extend=self.extend, pad=0.02, aspect=22 * len(axes))
        bar.ax.tick_params(labelsize="small")
