"""The loop that alternates reconstruction and scatter simulation."""

import math
import warnings

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._arithmetic import ratio
from jaxpet._checks import check_shape, is_traced, whole_number
from jaxpet._progress import advance, progress_bar
from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.models import EmissionModel
from jaxpet.physics import EnergyWindow, attenuation_factors, fit_tails, scatter_tails, simulate_scatter
from jaxpet.physics.normalisation import check_geometry, pairs_or_one
from jaxpet.physics.scatter.coarse import coarser
from jaxpet.physics.scatter.simulation import checked_grid, checked_mu, voxel_mm
from jaxpet.physics.terms import checked, plus, times
from jaxpet.projectors import projector
from jaxpet.solvers import osem
from jaxpet.solvers.inputs import checked_counts
from jaxpet.solvers.result import UnexplainedCountsWarning

# Scatter depends only on an image's coarse shape, which EM finds in few updates.
_UPDATES, _MOST_SUBSETS, _FEWEST_VIEWS = 12, 14, 6
# Too much scatter gives a faint image, and so too little scatter. Without a tail fit that needs damping.
_STEP = 2 / 3
# Multiple scatter and activity beyond the image explain a scale up to about 2.
_PLAUSIBLE_SCALE = (1 / 3, 3)


class ScatterEstimate(eqx.Module):
    """The result of `estimate_scatter`.

    Attributes:
        scatter: Expected scattered counts in each bin, to add to a model's background.
        scale: The factor by which the tail fit multiplied each plane of the simulation.
        fraction: The scatter's share of the prompts less the randoms.
    """

    scatter: Float[Array, "..."]
    scale: Float[Array, " plane"]
    fraction: Float[Array, ""]


class ScatterScaleWarning(UserWarning):
    """The tails hold far more or far fewer counts than the scatter simulation predicts."""


def estimate_scatter(
    prompts: ArrayLike,
    geometry: SinogramGeometry,
    grid: ImageGrid,
    mu: ArrayLike,
    *,
    mu_grid: ImageGrid | None = None,
    normalisation: ArrayLike | None = None,
    randoms: ArrayLike = 0.0,
    survival: ArrayLike | None = None,
    window: EnergyWindow | None = None,
    rounds: int = 3,
    tail_fit: bool = True,
    progress: bool | None = None,
) -> ScatterEstimate:
    """Estimate a scan's scatter: reconstruct coarsely, simulate that image's scatter, fit it, and repeat.

    Args:
        prompts: The measured counts.
        geometry: Their geometry.
        grid: A grid that holds all the activity. A coarser one of the same extent is used.
        mu: Attenuation at 511 keV in 1/mm.
        mu_grid: The grid of `mu`. By default `grid`.
        normalisation: All of the model's factors except attenuation. By default each bin's crystal pairs.
        randoms: Expected randoms, as in a model's background.
        survival: The attenuation factors of `mu`, which save a projection.
        window: The scanner's energy window and resolution. By default `EnergyWindow()`.
        rounds: How often to reconstruct and simulate.
        tail_fit: Whether to scale the simulation to the bins that miss the body.
        progress: Whether to show a progress bar. By default long runs do.
    """
    check_geometry(geometry)
    check_shape("prompts", prompts, geometry.shape)
    grid, mu_grid, rounds = checked_grid("grid", grid), mu_grid or grid, whole_number("rounds", rounds)
    mu, randoms = checked_mu(mu, mu_grid), checked("randoms", randoms, geometry.shape)
    if normalisation is None:
        normalisation = pairs_or_one(geometry)
    normalisation = checked("normalisation", normalisation, geometry.shape)
    if survival is None:
        survival = attenuation_factors(projector(geometry.with_tof(None), mu_grid), mu)
    factors = times(normalisation, checked("survival", survival, geometry.shape))
    tails = scatter_tails(mu, mu_grid, geometry) if tail_fit else None

    coarse = coarser(grid, voxel_mm(geometry.scanner))
    model = EmissionModel(projector(geometry, coarse), factors, randoms)
    prompts = checked_counts(model, prompts)
    subsets = max(1, min(_MOST_SUBSETS, model.views // _FEWEST_VIEWS))
    image, scatter, scale = None, jnp.zeros(()), jnp.ones(geometry.planes)
    with progress_bar("Scatter", rounds, prompts.size * rounds, progress, model, prompts) as bar:
        for _ in range(rounds):
            with warnings.catch_warnings():
                # Until there is an estimate, nothing explains the scatter in bins that miss the grid.
                warnings.simplefilter("ignore", UnexplainedCountsWarning)
                current = EmissionModel(model.operator, factors, plus(randoms, scatter))
                image = osem(
                    current, prompts, subsets, math.ceil(_UPDATES / subsets), image, progress=False
                ).image
            del current
            simulated = times(
                normalisation, simulate_scatter(image, mu, coarse, geometry, window, mu_grid=mu_grid)
            )
            if tails is None:
                scatter = plus((1 - _STEP) * scatter, _STEP * simulated)
            else:
                scale = fit_tails(simulated, prompts, geometry, tails, randoms=randoms)
                scatter = times(scale[:, None, None], simulated)
            del simulated
            if bar is not None:
                advance(bar)

    typical = jnp.median(scale)
    if not is_traced(typical) and not _PLAUSIBLE_SCALE[0] < typical < _PLAUSIBLE_SCALE[1]:
        warnings.warn(
            f"The tails hold {typical:.2g} times the simulated scatter, where about 1 is expected. "
            "Check the randoms, the energy window, and that the attenuation map covers the whole body and "
            "lines up with it.",
            ScatterScaleWarning,
            stacklevel=2,
        )
    net = prompts.sum(dtype=scatter.dtype) - model.total_background()
    return ScatterEstimate(scatter, scale, ratio(scatter.sum(), net, 0))
