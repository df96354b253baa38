"""All corrections of a scan, gathered in one model."""

from collections.abc import Sequence

from jaxtyping import ArrayLike

from jaxpet._checks import check_shape
from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.models import EmissionModel
from jaxpet.models.base import per_bin
from jaxpet.physics import (
    Calibration,
    EnergyWindow,
    GaussianBlur,
    attenuation_factors,
    pairs_per_bin,
    randoms_from_delayed,
)
from jaxpet.physics.normalisation import check_geometry, pairs_or_one
from jaxpet.physics.terms import plus, times
from jaxpet.pipeline.scatter import estimate_scatter
from jaxpet.projectors import projector


def corrected_model(
    prompts: ArrayLike,
    geometry: SinogramGeometry,
    grid: ImageGrid,
    *,
    mu: ArrayLike | None = None,
    mu_grid: ImageGrid | None = None,
    efficiencies: ArrayLike | None = None,
    factors: ArrayLike = 1.0,
    delayed: ArrayLike | None = None,
    randoms: ArrayLike | None = None,
    calibration: Calibration | None = None,
    scatter: EnergyWindow | None = None,
    resolution_mm: ArrayLike | Sequence[float] | None = None,
    progress: bool | None = None,
) -> EmissionModel:
    """The model of a measured scan, with every correction that it is given the means for.

    Any solver reconstructs the raw prompts with it. With a `calibration` the image is in Bq/mL.

    Args:
        prompts: The measured counts.
        geometry: Their geometry.
        grid: The image's grid.
        mu: Attenuation at 511 keV in 1/mm.
        mu_grid: The grid of `mu`. By default `grid`.
        efficiencies: One for each `(ring, crystal)`. By default 1, and 0 in gaps.
        factors: Any further factor of each bin, such as the live time or a geometric profile.
        delayed: Delayed coincidences, from which the randoms are fitted.
        randoms: Expected randoms, in place of `delayed`.
        calibration: The scanner's factor, the frame's length and the decay.
        scatter: The scanner's energy window, to have scatter estimated. It needs `mu`.
        resolution_mm: The FWHM of a Gaussian resolution model.
        progress: Whether to show the scatter loop's progress. By default long runs do.
    """
    check_geometry(geometry)
    check_shape("prompts", prompts, geometry.shape)
    if delayed is not None and randoms is not None:
        raise ValueError("Give `delayed` or `randoms`, not both: each stands for all the randoms.")
    if not isinstance(scatter, EnergyWindow | None):
        raise TypeError(f"`scatter` is a {type(scatter).__name__}. Give the scanner's EnergyWindow, or None.")
    if mu is None and (scatter is not None or mu_grid is not None):
        raise ValueError("`scatter` and `mu_grid` need an attenuation map. Give it as `mu`.")
    operator = projector(geometry, grid)
    if resolution_mm is not None:
        operator = operator @ GaussianBlur(grid, resolution_mm)

    factors = times(
        per_bin("factors", factors, geometry.shape), (calibration or Calibration()).counts_per_unit
    )
    factors = times(
        factors, pairs_or_one(geometry) if efficiencies is None else pairs_per_bin(geometry, efficiencies)
    )
    if delayed is not None:
        randoms = randoms_from_delayed(delayed, geometry, live=efficiencies)
    background = per_bin("randoms", 0.0 if randoms is None else randoms, geometry.shape)
    if mu is None:
        return EmissionModel(operator, factors, background)

    survival = attenuation_factors(projector(geometry.with_tof(None), mu_grid or grid), mu)
    if scatter is not None:
        estimate = estimate_scatter(
            prompts,
            geometry,
            grid,
            mu,
            mu_grid=mu_grid,
            normalisation=factors,
            randoms=background,
            survival=survival,
            window=scatter,
            progress=progress,
        )
        background = plus(background, estimate.scatter)
    return EmissionModel(operator, times(factors, survival), background)
