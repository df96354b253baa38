"""EM-ML's o(1/k) decay."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpet.diagnostics.convergence import ConvergenceReport, excess_bounds
from jaxpet.diagnostics.convergence_terms import ConvergenceTerms
from jaxpet.plot.style import Where, panels, tidy


def convergence(report: ConvergenceReport, *, ax: Where = None) -> Figure:
    """Show the o(1/k) sequences under their bounds, the same times k, and each inequality's margin.

    With `ax`, it draws as many of those three panels as there are axes.
    """
    if not isinstance(report, ConvergenceReport):
        raise TypeError(f"`report` is a {type(report).__name__}. Pass what `check_convergence` returned.")
    if report.status.ndim:
        raise ValueError("`report` holds a batch. Pick one run with `jax.tree.map(lambda a: a[0], report)`.")
    report = jax.device_get(report)
    figure, axes = panels(ax, 1, 3, (14, 5))
    for panel, draw in zip(axes.flat, (_decay, _decay_times_k, _margins), strict=False):
        draw(panel, report)
        panel.set(xscale="log", yscale="log")
        tidy(panel, "iteration k", "counts")
        panel.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False, fontsize="small"
        )
    return figure


def _decay(panel: Axes, report: ConvergenceReport) -> None:
    _sequences(panel, report.terms, times_k=False)
    bounds = (*excess_bounds(report.terms), report.terms.excess_bound)
    names = ("O(1/k) bound on $E_k$", "o(1/k) bound on $E_k$", "duality bound on $E_k$")
    for name, values, style in zip(names, bounds, ("--", "-.", ":"), strict=True):
        _curve(panel, values, linestyle=style, color="0.35", linewidth=1, label=name)
    panel.set_title("Decay")


def _decay_times_k(panel: Axes, report: ConvergenceReport) -> None:
    _sequences(panel, report.terms, times_k=True)
    panel.set_title("A sequence is o(1/k) if this falls to 0")


def _margins(panel: Axes, report: ConvergenceReport) -> None:
    for name, margin in report.margins.items():
        _curve(panel, margin, label=name.replace("_", " "))
    k = np.arange(1, len(report.tolerance))
    panel.fill_between(k, 0, report.tolerance[1:], color="0.9", label="tolerance", zorder=0)
    panel.set_title(f"Margins of the inequalities: {'all hold' if report.holds else 'not all hold'}")


def _sequences(panel: Axes, terms: ConvergenceTerms, times_k: bool) -> None:
    sequences = [
        # With consistent counts the excess lies on top of the misfit.
        ("misfit", "$K_k$", terms.misfit, {"color": "C3", "linewidth": 4, "alpha": 0.5}),
        ("excess", "$E_k = K_k - K^*$", terms.excess, {"color": "C0"}),
        ("step", "$KL_s(x_{k+1}, x_k)$", terms.step, {"color": "C2"}),
        ("squared step", r"$\|x_{k+1} - x_k\|_1^2 / C$", terms.squared_step, {"color": "C1"}),
    ]
    for name, symbol, values, style in sequences:
        if times_k:
            _curve(panel, np.arange(len(values)) * values, label=f"$k$ times the {name}", **style)
        else:
            _curve(panel, values, label=f"{name} {symbol}", **style)


def _curve(panel: Axes, values: jax.Array | np.ndarray, **style: Any) -> None:
    """From k = 1, with gaps in place of what a logarithmic axis cannot show."""
    panel.plot(np.arange(1, len(values)), np.where(values > 0, values, np.nan)[1:], **style)
