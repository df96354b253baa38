"""What solvers recorded along their runs."""

import math
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxpet.plot.style import panels, tidy

_MOST_LINES = 32


def history(*, ylabel: str = "recorded value", **results: Any) -> Figure:
    """Plot the histories of runs, each under its keyword, with one panel for each recorded quantity.

    A result from `vmap` is drawn as its median, in a band that holds 90% of the replicates.

    Args:
        ylabel: The name of a quantity that was recorded bare, as the default log-likelihood is. Entries of a
            dict or named tuple bring their own.
        results: Reconstructions, or their histories.

    Example:
        >>> history(mlem=mlem(model, counts), osem=osem(model, counts, subsets=8), ylabel="log-likelihood")
    """
    curves: dict[str, dict[str, np.ndarray]] = {}
    for name, result in results.items():
        batch = np.shape(getattr(result, "status", 0))
        recorded = np.asarray(result) if isinstance(result, list) else getattr(result, "history", result)
        for path, leaf in jax.tree.leaves_with_path(recorded):
            quantity = jax.tree_util.keystr(path, simple=True, separator=" ").replace("_", " ") or ylabel
            curves.setdefault(quantity, {})[name] = _replicates(name, np.asarray(leaf, float), batch)
    if not curves:
        raise ValueError("There is no history to plot. Name each result, as in `history(em=result)`.")

    rows = math.ceil(len(curves) / 3)
    columns = math.ceil(len(curves) / rows)
    figure, axes = panels(rows, columns, (4.2 * columns + 1, 3.5 * rows))
    for panel, (quantity, runs) in zip(axes.flat, curves.items(), strict=False):
        for name, values in runs.items():
            _draw(panel, name, values, f"C{list(results).index(name)}")
        _choose_scale(panel, np.concatenate([values.ravel() for values in runs.values()]))
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        tidy(panel, "iteration", quantity)
        panel.legend(frameon=False)
    for panel in axes.flat[len(curves) :]:
        panel.set_axis_off()
    return figure


def _replicates(name: str, values: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    """The values with axes `(replicate, iteration, line)`."""
    shape = values.shape[len(batch) :]
    if not shape or shape[0] == 0 or math.prod(shape[1:]) > _MOST_LINES:
        raise ValueError(
            f"`{name}` has a history of shape {shape}, but 1 to {_MOST_LINES} numbers for each of one or "
            "more iterations are needed. Record a summary, or show recorded images with `compare`."
        )
    return values.reshape(math.prod(batch), shape[0], -1)


def _draw(panel: Axes, name: str, values: np.ndarray, colour: str) -> None:
    iterations = np.arange(1, values.shape[1] + 1)
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95], axis=0) if len(values) > 1 else [values[0]] * 3
    lines = panel.plot(iterations, median, color=colour, marker="." if len(iterations) <= 20 else "")
    lines[0].set_label(name)
    if len(values) > 1:
        for bottom, top in zip(low.T, high.T, strict=True):
            panel.fill_between(iterations, bottom, top, color=colour, alpha=0.2, linewidth=0)


def _choose_scale(panel: Axes, values: np.ndarray) -> None:
    """A logarithmic axis for values of one sign that span decades, as early iterations often do."""
    values = values[np.isfinite(values)]
    if values.size == 0 or np.abs(values).max() <= 30 * np.abs(values).min():
        return
    if (values > 0).all():
        panel.set_yscale("log")
    elif (values < 0).all():
        panel.set_yscale("symlog", linthresh=-values.max() / 10)
        panel.autoscale(axis="y")
