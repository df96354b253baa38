"""The loop that alternates reconstruction and scatter simulation, and fits the simulation to the scan."""

import math
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._arithmetic import ratio
from jaxpet._checks import check_shape, is_traced, whole_number
from jaxpet._module import Module
from jaxpet._progress import advance, progress_bar
from jaxpet.geometry import Events, ImageGrid, Lines, SinogramGeometry
from jaxpet.physics import EnergyWindow, attenuation_factors
from jaxpet.physics.normalisation import PairSums, check_geometry, has_crystal_pairs
from jaxpet.physics.scatter.simulation import checked_grid, checked_mu, coarse_scanner, scatter_table
from jaxpet.physics.scatter.table import ScatterTable
from jaxpet.physics.scatter.tails import POOLED_MM, pooled_ratio
from jaxpet.physics.scatter.term import Scatter
from jaxpet.physics.terms import PerBin, Term, checked, expanded, times
from jaxpet.pipeline.coarse_image import CoarseImaging, Image, PerLine
from jaxpet.pipeline.coarse_scan import CoarseScan, coarse_scan
from jaxpet.projectors import projector

# Each round also tries this much more scatter, to learn how the image and its simulation respond.
_TRIAL = 0.1
# The most by which one round changes the scatter, and the logarithm of a voxel.
_STEP_RANGE, _MOST_LOG_CHANGE = (-0.7, 2.0), 2.0
# A line's weight in the fit falls with this power of the scatter's share of its scatter and trues, because a
# coarse image's small errors in the trues would outweigh the scatter.
_TRUES_PENALTY = 32
# Where the counts do not fix the scale it stays at 1. That belief weighs as much as this many counts (20%
# either way), plus this share of the scatter's, since more counts do not cure a coarse image's errors.
_PRIOR_COUNTS, _PRIOR_SHARE = 25.0, 2e-4
# With fewer scattered counts than these the image follows the noise, which lowers the fit, so that the belief
# must weigh up to that many more.
_FEW_COUNTS, _PRIOR_IF_FEW = 1e4, 400.0
# Multiple scatter and activity beyond the grid explain a scale of up to about 2.
_USUAL_SCALE, _POSSIBLE_SCALE = 2.0, 3.0


class ScatterEstimate(Module):
    """The result of `estimate_scatter`.

    Attributes:
        term: Expected scattered counts in each bin, in a compact form, to add to a model's background.
        scale: The factor by which the fit multiplied each plane of the simulation.
        fraction: The scatter's share of the prompts less the randoms.
    """

    term: Term
    scale: Float[Array, " plane"]
    fraction: Float[Array, ""]

    @property
    def scatter(self) -> Float[Array, "..."]:
        """All of `term` as an array, which with time of flight may take many gigabytes."""
        return expanded(self.term)


class ScatterScaleWarning(UserWarning):
    """The scan holds over twice or under half the scatter that the simulation predicts."""


class _Trial(NamedTuple):
    """The image that some amount of scatter leads to, with its trues and its own simulated scatter."""

    image: Image
    trues: PerLine
    simulated: PerLine


class _Fit(NamedTuple):
    """The image, the number of scattered counts, their ratio to the simulation's, and its profile along z."""

    image: Image
    total: Float[Array, ""]
    scale: Float[Array, ""]
    profile: Float[Array, " level"]


def estimate_scatter(
    prompts: ArrayLike | Events | Lines,
    geometry: SinogramGeometry,
    grid: ImageGrid,
    mu: ArrayLike,
    *,
    mu_grid: ImageGrid | None = None,
    normalisation: PerBin | None = None,
    randoms: PerBin = 0.0,
    survival: PerBin | None = None,
    window: EnergyWindow | None = None,
    rounds: int = 3,
    tail_fit: bool = True,
    progress: bool | None = None,
) -> ScatterEstimate:
    """Estimate a scan's scatter: reconstruct coarsely, simulate that image's scatter, fit it, and repeat.

    The scale of the simulation is fitted together with the image, mostly on the lines that hold few trues:
    those that miss the body, and those that cross only its cold parts. A scale beyond 1/3 to 3 is an error.

    Args:
        prompts: The measured counts, or the events. A sinogram is read once, and may be memory-mapped.
        geometry: Their bins. For the events of any scanner, `SinogramGeometry.of_all_pairs(scanner, tof)`.
        grid: A grid that holds all the activity. A coarser one of the same extent is used.
        mu: Attenuation at 511 keV in 1/mm.
        mu_grid: The grid of `mu`. By default `grid`.
        normalisation: All of the model's factors except attenuation. By default each bin's crystal pairs.
        randoms: Expected randoms in each bin, as in a model's background.
        survival: The attenuation factors of `mu`, which save a projection.
        window: The energy window and resolution. By default `EnergyWindow.of(geometry.scanner)`.
        rounds: How often to reconstruct and simulate.
        tail_fit: Whether to fit the scale. Otherwise it is 1.
        progress: Whether to show a progress bar. By default long runs do.
    """
    check_geometry(geometry)
    if isinstance(prompts, Events):
        prompts = prompts.prompts
    elif not isinstance(prompts, Lines):
        check_shape("prompts", prompts, geometry.shape)
    grid, mu_grid, rounds = checked_grid("grid", grid), mu_grid or grid, whole_number("rounds", rounds)
    mu, cylinder, plain = checked_mu(mu, mu_grid), coarse_scanner(geometry.scanner), geometry.with_tof(None)
    if normalisation is None:
        normalisation = PairSums.of(geometry) if has_crystal_pairs(geometry) else 1.0
    if survival is None:
        survival = attenuation_factors(projector(plain, mu_grid), mu)
    terms = {"normalisation": normalisation, "survival": survival, "randoms": randoms}
    terms = {name: checked(name, values, geometry.shape) for name, values in terms.items()}
    scan = coarse_scan(prompts, geometry, cylinder, **terms)
    imaging = CoarseImaging.of(scan, cylinder, geometry.tof, grid, mu, mu_grid)
    levels = np.linspace(cylinder.ring_z_mm[0], cylinder.ring_z_mm[-1], 2 * cylinder.rings - 1)

    def table_of(image: Image, bins: SinogramGeometry = plain) -> ScatterTable:
        return scatter_table(imaging.source(image), mu, imaging.source_grid, bins, window, mu_grid)

    def in_counts(table: ScatterTable) -> PerLine:
        return scan.normalisation * table.on_lines(scan.ends)

    def trial(image: Image, scatter: PerLine, faint: Array, recorded: Array | float) -> _Trial:
        image, trues = imaging.reconstruct(image, scan.randoms + scatter, faint)
        return _Trial(image, trues, recorded * in_counts(table_of(image)))

    work = math.prod(geometry.shape) * rounds
    with progress_bar("Scatter", rounds, work, progress, scan, mu, window) as bar:
        image, trues = imaging.reconstruct(imaging.uniform(), scan.randoms)
        table = table_of(image)
        simulated = in_counts(table)
        # That image took the scatter for trues, and is too bright by as much.
        scatter = simulated * ratio(trues.sum(), trues.sum() + simulated.sum())
        image, haze = imaging.reconstruct(image, scan.randoms + scatter)[0], imaging.haze(scatter)
        fit = _Fit(image, scatter.sum(), jnp.ones(()), jnp.ones(len(levels)))

        for rounds_left in reversed(range(rounds)):
            image, faint = imaging.restricted(fit.image, fit.total * haze)
            table = table_of(image)
            simulated, recorded = in_counts(table), 1.0
            if geometry.tof is not None and not rounds_left:
                # Time of flight is slow to simulate. Its bins may also leave out some of the scatter.
                table, whole = table_of(image, geometry), simulated
                simulated = in_counts(table.without_tof())
                recorded = jnp.minimum(ratio(simulated, whole), 1)
            scatter = _shared_out(fit.total, simulated, fit.profile, scan, levels)
            trials = [trial(image, more * scatter, faint, recorded) for more in (1, 1 + _TRIAL)]
            fit = _next_fit(fit, *trials, scan, levels, tail_fit)
            if bar is not None:
                advance(bar)

    if not is_traced(fit):
        _check_scale(float(fit.scale))
    ring_z = np.array(cylinder.ring_z_mm)
    table = table.scaled(jnp.interp((ring_z[:, None] + ring_z) / 2, levels, fit.profile))
    table = table.scaled(ratio(fit.total, in_counts(table.without_tof()).sum()))
    return ScatterEstimate(
        times(terms["normalisation"], Scatter(table, geometry)),
        fit.scale * jnp.interp(np.mean(geometry.axial_endpoints(), axis=0), levels, fit.profile),
        ratio(fit.total, scan.counts.sum() - scan.randoms.sum()),
    )


@jax.jit
def _shared_out(total: Array, simulated: PerLine, profile: Array, scan: CoarseScan, levels: Array) -> PerLine:
    """So many counts, in the shape of a simulation times a profile along z."""
    shape = simulated * jnp.interp(scan.ends[0].mean(axis=0), levels, profile)
    return shape * ratio(total, shape.sum())


@eqx.filter_jit
def _next_fit(
    fit: _Fit, now: _Trial, more: _Trial, scan: CoarseScan, levels: Array, uses_counts: bool
) -> _Fit:
    """One Gauss-Newton step in the amount of scatter, with the image and its simulation following."""
    totals = fit.total, (1 + _TRIAL) * fit.total
    (scatter, scale), (more_scatter, more_scale) = (
        (
            _shared_out(total, trial.simulated, fit.profile, scan, levels),
            ratio(total, trial.simulated.sum(), 1),
        )
        for total, trial in zip(totals, (now, more), strict=True)
    )
    mean = now.trues + scatter + scan.randoms
    mean_slope = (more.trues + more_scatter - now.trues - scatter) / _TRIAL
    scale_slope = (more_scale - scale) / _TRIAL

    weight = uses_counts * ratio(ratio(scatter, scatter + now.trues) ** _TRUES_PENALTY, mean)
    prior = _PRIOR_COUNTS + _PRIOR_SHARE * (scatter * ratio(scatter, mean)).sum()
    prior += _PRIOR_IF_FEW * _FEW_COUNTS / (_FEW_COUNTS + fit.total)
    gradient = (weight * mean_slope * (scan.counts - mean)).sum() + prior * scale_slope * (1 - scale)
    curvature = (weight * mean_slope * mean_slope).sum() + prior * scale_slope**2
    step = jnp.clip(ratio(gradient, curvature), *_STEP_RANGE)

    flat = _shared_out(fit.total, now.simulated, jnp.ones_like(fit.profile), scan, levels)
    level = jnp.abs(scan.ends[0].mean(axis=0)[:, None] - levels[None]).argmin(axis=1)
    measured = scan.counts - scan.randoms - now.trues
    _, profile = pooled_ratio(weight * flat * measured, weight * flat * flat, level, levels, POOLED_MM)
    profile = ratio(profile * flat.sum(), (profile[level] * flat).sum(), 1)

    log_change = (ratio(more.image, now.image, 1) - 1) * (step / _TRIAL)
    image = now.image * jnp.exp(jnp.clip(log_change, -_MOST_LOG_CHANGE, _MOST_LOG_CHANGE))
    return _Fit(image, fit.total * (1 + step), scale + step * scale_slope, profile)


def _check_scale(scale: float) -> None:
    message = (
        f"The scan holds {max(0, scale):.2g} times the simulated scatter, where about 1 is expected. "
        "Check the randoms, the energy window, that the prompts were not corrected already, and that the "
        "attenuation map covers the whole body and lines up with it."
    )
    if not 1 / _POSSIBLE_SCALE <= scale <= _POSSIBLE_SCALE:
        raise ValueError(message)
    if not 1 / _USUAL_SCALE <= scale <= _USUAL_SCALE:
        warnings.warn(message, ScatterScaleWarning, stacklevel=3)
