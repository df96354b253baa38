"""The trade between entropy and likelihood."""

import numpy as np
from matplotlib.figure import Figure

from jaxpet.diagnostics.entropy import Comparisons, Frontier
from jaxpet.plot.style import Where, panels, tidy
from jaxpet.solvers import Status

_LABELS = {
    "from_measure": "relative entropy to the measure",
    "from_truth": "relative entropy to the true image",
    "from_true_mean": "relative entropy to the true mean",
}


def entropy_path(path: Comparisons, frontier: Frontier | None = None, *, ax: Where = None) -> Figure:
    """Plot EM's iterates against their deviance, beside the maximum-entropy frontier. EM moves to the right.

    A true image adds the errors in image space and in data space, where they are finite. Iterates
    0, 1, 10, ... are numbered, and only the bounds that `maxent` met are drawn. With `ax`, it draws as
    many of the panels as there are axes.

    Example:
        >>> entropy_path(em_path(model, counts), maxent_frontier(model, counts, [10, 20, 40]))
    """
    if not isinstance(path, Comparisons) or np.ndim(path.deviance) != 1:
        raise ValueError("`path` must be the result of one call of `em_path`. Index a batch first.")
    known = {name: np.asarray(getattr(path, name), float) for name in _LABELS}
    curves = {name: values for name, values in known.items() if np.isfinite(values).any()}
    deviance = np.asarray(path.deviance)
    figure, axes = panels(ax, 1, len(curves), (4.2 * len(curves) + 1, 3.5))
    for panel, (name, values) in zip(axes.flat, curves.items(), strict=False):
        panel.plot(deviance, values, marker=".", markersize=4, label="EM")
        for k in (0, *10 ** np.arange(len(str(len(values) - 1)))):
            if k < len(values):
                panel.annotate(
                    str(k), (deviance[k], values[k]), (4, 4), textcoords="offset points", color="C0"
                )
        if frontier is not None and getattr(frontier.comparisons, name) is not None:
            met = np.asarray(frontier.status) == Status.OK
            x, y = (np.asarray(getattr(frontier.comparisons, field))[met] for field in ("deviance", name))
            panel.plot(np.sort(x), y[np.argsort(x)], marker="o", markersize=3, label="maximum entropy")
        # An exact fit takes the deviance to 0, which a logarithmic axis cannot show.
        panel.set_xscale("log" if deviance.min() >= 1 else "symlog")
        panel.autoscale(axis="x")
        panel.invert_xaxis()
        tidy(panel, "deviance", _LABELS[name])
    axes.flat[0].legend(frameon=False)
    return figure
