"""The command's four algorithms, with settings that need no knowledge of the image's unit."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxpet import priors, solvers
from jaxpet._checks import whole_number
from jaxpet.geometry import ImageGrid
from jaxpet.io.checkpoint import stored_schedule
from jaxpet.models import Model
from jaxpet.solvers import Checkpoint, Reconstruction, Status
from jaxpet.solvers.driver import CheckpointLike, Inputs, drive
from jaxpet.solvers.em import DEFAULT_UPDATES, planned_osem
from jaxpet.solvers.problem import survey
from jaxpet.solvers.result import raise_on_failure
from jaxpet.solvers.subsets import effective_counts

_SETTINGS = {
    "osem": {"subsets", "iterations"},
    "mlem": {"iterations"},
    "map": {"iterations", "beta"},
    "maxent": set(),
}
_BETA = 0.01
# The prior costs a spike up to 6 beta of its activity, and a sparse scan's image is all spikes. So below
# these noise-equivalent counts through a voxel the default falls with them, to this share of itself.
_AMPLE_COUNTS, _LEAST_SHARE = 1000.0, 0.3
# The PETRIC challenge's rounding of the prior's corner, as a share of the start image's maximum.
_EPSILON = 1e-3
# The updates of EM-ML, and of OSEM with subsets that the caller chose.
_UPDATES = 40


def solve(
    model: Model,
    counts: ArrayLike,
    grid: ImageGrid,
    algorithm: str = "osem",
    *,
    subsets: int | None = None,
    iterations: int | None = None,
    beta: float | None = None,
    checkpoint: CheckpointLike = None,
    report: Callable[[str, str], object] | None = None,
) -> Reconstruction:
    """Reconstruct as `jaxpet reconstruct` does.

    Args:
        model, counts, grid: The scan, and the grid of the model's images.
        algorithm: "osem", "mlem", "map" or "maxent".
        subsets: Those of OSEM. By default they are chosen from the views and the counts.
        iterations: Passes over the data. By default enough for 40 to 48 updates; MAP runs until it converges.
        beta: The weight of MAP's relative difference prior, as a share of the sensitivity. By default 0.01,
            and down to 0.003 for a sparse scan.
        checkpoint: As in `mlem`.
        report: Called with the name and the text of each step.
    """
    check_settings(algorithm, subsets=subsets, iterations=iterations, beta=beta)
    iterations = None if iterations is None else whole_number("iterations", iterations)
    say = report or (lambda _name, _text: None)
    stored = None
    if checkpoint is not None:
        checkpoint = dataclasses.replace(Checkpoint.of(checkpoint), report=lambda text: say("resumed", text))
        if (stored := stored_schedule(Path(checkpoint.path))) is not None:
            subsets, iterations = subsets or stored.osem_subsets, iterations or stored.passes

    if algorithm == "maxent":
        say("method", "maximum entropy")
        return solvers.maxent(model, counts, checkpoint=checkpoint)  # pyright: ignore[reportArgumentType]
    if algorithm == "mlem":
        say("method", f"EM-ML, {iterations or _UPDATES} iterations")
        return solvers.mlem(model, counts, iterations or _UPDATES, checkpoint=checkpoint)
    inputs = Inputs.of(model, counts, None, None, None)
    if algorithm == "osem":
        method, problem = planned_osem(inputs, subsets)
        iterations = iterations or math.ceil(
            (DEFAULT_UPDATES if subsets is None else _UPDATES) / problem.subsets
        )
        say("method", f"OSEM, {iterations} iterations of {problem.subsets} subsets")
        return raise_on_failure(
            drive(inputs, method, iterations, checkpoint, None, name="OSEM", problem=problem).result
        )

    found = survey(inputs.model, inputs.counts, 1, inputs.dtype)
    if beta is None:
        share = float(effective_counts(inputs.model, inputs.counts)) / _AMPLE_COUNTS
        beta = _BETA if stored is not None else round(_BETA * min(1, max(_LEAST_SHARE, share)), 4)
    say("method", f"MAP, relative difference prior, beta {beta:g}")
    start = solvers.osem(model, counts, subsets, 1).image
    # Weighing by the sensitivity frees beta of the image's unit and of the scale of the factors.
    kappa = jnp.sqrt(found.sensitivity)
    prior = priors.RelativeDifference(grid, beta, epsilon=_EPSILON * start.max(), kappa=kappa)
    method = solvers.SVRG(None if stored is None else stored.subsets)
    result = solvers.map_estimate(
        model, counts, prior, iterations, start, method=method, checkpoint=checkpoint
    )
    verdict = "converged" if int(result.status) == Status.OK else "not converged"
    say("passes", f"{int(result.iterations)}, {verdict} (residual {float(result.residual):.2g})")
    return result


def check_settings(algorithm: str, **settings: float | None) -> None:
    """Raise for a setting that the algorithm would ignore."""
    if algorithm not in _SETTINGS:
        raise ValueError(f"`algorithm` is {algorithm!r}. Choose one of {', '.join(_SETTINGS)}.")
    for name, value in settings.items():
        if value is not None and name not in _SETTINGS[algorithm]:
            users = " and ".join(other for other, names in _SETTINGS.items() if name in names)
            raise ValueError(f"`{name}` (--{name}) is for {users}. Leave it out with {algorithm}.")
