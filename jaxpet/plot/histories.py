"""What solvers recorded along their runs."""

import math
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from jaxpet.plot.style import Where, check_room, panels, tidy

_MOST_LINES = 32
# If the second halves of all runs fill less of the axis than this, it is stretched around their end.
_LEAST_LATE_SHARE = 0.15
# Changes below this share of a value are float32's rounding.
_RESOLUTION = 1e-6
_MOST_TICKS = 7
_STRETCHED = "axis stretched to show late iterations"


def history(*, ylabel: str | None = None, ax: Where = None, **results: Any) -> Figure:
    """Plot the histories of runs, each under its keyword, with one panel for each recorded quantity.

    A result from `vmap` is drawn as its median, in a band that holds 90% of the replicates. Where the runs
    level off, the axis is logarithmic in the distance from their best value, so late iterations can be read.

    Args:
        ylabel: The name of a quantity that was recorded bare, by your own `record`. A solver's default
            history, and entries of a dict or named tuple, bring their own.
        ax: Axes to draw in, one for each quantity.
        results: Reconstructions, or their histories.

    Example:
        >>> history(mlem=mlem(model, counts), osem=osem(model, counts, subsets=8))
    """
    curves: dict[str, dict[str, np.ndarray]] = {}
    for name, result in results.items():
        batch = np.shape(getattr(result, "status", 0))
        recorded = np.asarray(result) if isinstance(result, list) else getattr(result, "history", result)
        bare = ylabel or getattr(result, "history_label", None) or "recorded value"
        for path, leaf in jax.tree.leaves_with_path(recorded):
            quantity = jax.tree_util.keystr(path, simple=True, separator=" ").replace("_", " ") or bare
            curves.setdefault(quantity, {})[name] = _replicates(name, np.asarray(leaf, float), batch)
    if not curves:
        raise ValueError("There is no history to plot. Name each result, as in `history(em=result)`.")

    rows = math.ceil(len(curves) / 3)
    columns = math.ceil(len(curves) / rows)
    figure, axes = panels(ax, rows, columns, (4.2 * columns + 1, 3.5 * rows))
    check_room(axes, len(curves), "recorded quantities")
    for panel, (quantity, runs) in zip(axes.flat, curves.items(), strict=False):
        earlier_runs = len(panel.get_legend_handles_labels()[1])
        for name, values in runs.items():
            _draw(panel, name, values, f"C{earlier_runs + list(results).index(name)}")
        # The caller's axes may hold curves already.
        lines = [np.asarray(line.get_ydata(), float) for line in panel.lines]
        lines = [values[np.isfinite(values)] for values in lines]
        _choose_scale(panel, np.concatenate(lines))
        _stretch_late_iterations(panel, lines)
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        tidy(panel, "iteration", quantity)
        panel.legend(frameon=False)
    if ax is None:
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
    if panel.get_title("right") == _STRETCHED:
        panel.set_title("", loc="right")
        panel.set_yscale("linear")
    if values.size == 0 or np.abs(values).max() <= 30 * np.abs(values).min():
        return
    if (values > 0).all():
        panel.set_yscale("log")
    elif (values < 0).all():
        panel.set_yscale("symlog", linthresh=-values.max() / 10)
        panel.autoscale(axis="y")


def _stretch_late_iterations(panel: Axes, runs: list[np.ndarray]) -> None:
    """If the runs' second halves look flat, count the axis in decades from the value that they approach."""
    late = [values[len(values) // 2 :] for values in runs if len(values) > 2]
    if not late:
        return
    every, ends = np.concatenate(runs), np.concatenate(late)
    heights = [np.ptp(panel.yaxis.get_transform().transform(values)) for values in (ends, every)]
    if heights[0] >= _LEAST_LATE_SHARE * heights[1]:
        return
    best, worst = sorted((every.min(), every.max()), key=lambda value: abs(value - np.median(ends)))
    # The axis is linear within this distance of the best value: the late change of the calmest run.
    width = max(min(np.ptp(values) for values in late) / 2, _RESOLUTION * max(abs(best), abs(worst - best)))
    if abs(worst - best) < 10 * width:
        return
    panel.set_yscale(
        "function", functions=(lambda y: np.arcsinh((y - best) / width), lambda z: best + width * np.sinh(z))
    )
    panel.autoscale(axis="y")
    panel.yaxis.set_major_locator(FixedLocator(_even_ticks(best, worst, width)))
    panel.yaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:,.10g}".replace("-", "\N{MINUS SIGN}"))
    )
    panel.set_title(_STRETCHED, loc="right", fontsize="small", color="0.4")


def _even_ticks(best: float, worst: float, width: float) -> list[float]:
    """Values evenly spaced on the stretched axis, each with no more digits than tell it from the next."""
    places = np.linspace(0, np.arcsinh((worst - best) / width), _MOST_TICKS)
    values = best + width * np.sinh(places)
    gaps = np.abs(np.diff(values))
    digits = -np.floor(np.log10(np.r_[gaps[0], gaps] / 2)).astype(int)
    return [round(value, n) + 0.0 for value, n in zip(values.tolist(), digits.tolist(), strict=True)]
