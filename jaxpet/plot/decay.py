"""EM-ML's o(1/k) decay."""

import jax
import numpy as np
from matplotlib.figure import Figure

from jaxpet.diagnostics.convergence import ConvergenceReport, excess_bounds
from jaxpet.plot.style import panels, tidy


def convergence(report: ConvergenceReport) -> Figure:
    """Show the o(1/k) sequences under their bounds, the same times k, and each inequality's margin."""
    if not isinstance(report, ConvergenceReport):
        raise TypeError(f"`report` is a {type(report).__name__}. Pass what `check_convergence` returned.")
    if report.status.ndim:
        raise ValueError("`report` holds a batch. Pick one run with `jax.tree.map(lambda a: a[0], report)`.")
    report = jax.device_get(report)
    terms = report.terms
    k = np.arange(len(terms.misfit))
    figure, axes = panels(1, 3, (14, 5))
    decay, scaled, margins = axes[0]

    sequences = {
        "misfit $K_k$": terms.misfit,
        "excess $E_k = K_k - K^*$": terms.excess,
        "step $KL_s(x_{k+1}, x_k)$": terms.step,
        r"squared step $\|x_{k+1} - x_k\|_1^2 / C$": terms.squared_step,
    }
    for (name, values), colour in zip(sequences.items(), ("C3", "C0", "C2", "C1"), strict=True):
        decay.plot(k[1:], _positive(values)[1:], color=colour, label=name)
        scaled.plot(
            k[1:], _positive(k * values)[1:], color=colour, label=f"$k$ times the {name.split(' $')[0]}"
        )
    # With consistent counts the excess lies on top of the misfit.
    for panel in (decay, scaled):
        panel.lines[0].set(linewidth=4, alpha=0.5)
    bounds = (*excess_bounds(terms), terms.excess_bound)
    names = ("O(1/k) bound on $E_k$", "o(1/k) bound on $E_k$", "duality bound on $E_k$")
    for name, values, style in zip(names, bounds, ("--", "-.", ":"), strict=True):
        decay.plot(k[1:], _positive(values)[1:], style, color="0.35", linewidth=1, label=name)

    for name, margin in report.margins.items():
        margins.plot(k[1:-1], _positive(margin)[1:], label=name.replace("_", " "))
    margins.fill_between(k[1:-1], 0, report.tolerance[1:], color="0.9", label="tolerance", zorder=0)

    verdict = "all hold" if report.holds else "not all hold"
    titles = ("Decay", "A sequence is o(1/k) if this falls to 0", f"Margins of the inequalities: {verdict}")
    for panel, title in zip(axes[0], titles, strict=True):
        panel.set(xscale="log", yscale="log", title=title)
        tidy(panel, "iteration k", "counts")
        panel.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False, fontsize="small"
        )
    return figure


def _positive(values: jax.Array | np.ndarray) -> np.ndarray:
    """Gaps in place of what a logarithmic axis cannot show."""
    return np.where(values > 0, values, np.nan)
