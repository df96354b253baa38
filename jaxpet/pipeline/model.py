"""All corrections of a scan, gathered in one model, for a sinogram or for events."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxpet import listmode
from jaxpet._checks import check_shape
from jaxpet._module import Module
from jaxpet.geometry import TOF, Events, ImageGrid, Lines, Scanner
from jaxpet.geometry.bins import checked_events, has_tof
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.tof import MM_PER_PS
from jaxpet.listmode.coverage import Coverage, GridTooSmallError, can_check
from jaxpet.models import EmissionModel, ListModeModel
from jaxpet.physics import Calibration, EnergyWindow, corrections
from jaxpet.physics.normalisation import check_geometry
from jaxpet.physics.randoms import fitted_randoms, tof_shares
from jaxpet.physics.terms import PerBin, Term, expanded_if_small, plus, times
from jaxpet.pipeline.scatter import ScatterEstimate, estimate_scatter
from jaxpet.projectors import projector

Prompts = ArrayLike | Events | Lines

# Scatter varies little over half the timing resolution, so continuous times get bins about that wide.
_BINS_IN_A_FWHM, _MOST_TOF_BINS = 2, 41


class ScanTerms(Module):
    """The parts of a scan's model. Each is an array or a term that broadcasts to the bins of `geometry`.

    Attributes:
        geometry: The bins. Events' time-of-flight bins are among them, and a scanner has one for each pair.
        grid: The image's grid.
        normalisation: All factors but attenuation, the calibration included.
        attenuation: The share of pairs that survive.
        randoms: Expected counts, or `None`.
        other_background: What was given as `background` and `additive`, in counts, or `None`.
        scatter_estimate: The result of `estimate_scatter`, or `None`.
    """

    geometry: Geometry
    grid: ImageGrid
    normalisation: PerBin
    attenuation: PerBin = 1.0
    randoms: PerBin | None = None
    other_background: PerBin | None = None
    scatter_estimate: ScatterEstimate | None = None

    @property
    def scatter(self) -> PerBin | None:
        """Expected counts, or `None`."""
        return None if self.scatter_estimate is None else self.scatter_estimate.term

    @property
    def factors(self) -> PerBin:
        """The normalisation times the attenuation."""
        return times(self.normalisation, self.attenuation)

    @property
    def background(self) -> PerBin:
        """All counts that do not come from the image."""
        return _sum_of_any(self.randoms, self.other_background, self.scatter)

    def model(
        self, prompts: Prompts, resolution_mm: ArrayLike | Sequence[float] | None = None
    ) -> EmissionModel | ListModeModel:
        """The model of a sinogram, or of the prompts of a list."""
        if isinstance(prompts, Events | Lines):
            keywords = {"normalisation": self.factors, "background": self.background, "check_counts": False}
            return listmode.model(prompts, self.geometry, self.grid, fwhm_mm=resolution_mm, **keywords)
        before, grid = corrections.image_stage(self.geometry, self.grid, resolution_mm)
        operator = projector(self.geometry, grid)
        factors, background = (self._stored(values) for values in (self.factors, self.background))
        return EmissionModel(operator if before is None else operator @ before, factors, background)

    def _stored(self, values: PerBin) -> PerBin:
        values, rank = expanded_if_small(values), len(self.geometry.shape)
        return times(values, np.ones((1,) * rank, np.float32)) if isinstance(values, Term) else values


def corrected_model(
    prompts: Prompts,
    geometry: Geometry | Scanner,
    grid: ImageGrid,
    *,
    mu: ArrayLike | None = None,
    mu_grid: ImageGrid | None = None,
    normalisation: PerBin | None = None,
    efficiencies: ArrayLike | None = None,
    factors: PerBin | None = None,
    delayed: ArrayLike | Events | Lines | None = None,
    randoms: PerBin | None = None,
    background: PerBin | None = None,
    additive: PerBin | None = None,
    calibration: Calibration | None = None,
    scatter: EnergyWindow | None = None,
    resolution_mm: ArrayLike | Sequence[float] | None = None,
    progress: bool | None = None,
) -> Any:
    """The model of a measured scan, with every correction that it is given the means for.

    A sinogram gets an `EmissionModel`, and any solver reconstructs the raw prompts with it. Events get a
    `ListModeModel`, to go with `events.counts`. With a `calibration` the image is in Bq/mL.

    Each value for the bins is a number, an array or a term. `randoms`, `background` and `additive` without a
    time-of-flight axis are each line's total: over the whole coincidence window for `randoms`, and within the
    bins for the others. An axis of length 1 gives each bin's value. So does one number, for the bins of
    `geometry` as it is given: with a `Scanner` it is each pair's total.

    Args:
        prompts: The measured counts: a sinogram, `Events` or `Lines`.
        geometry: Their geometry. For events it may be a `Scanner`, which stands for all its crystal pairs.
        grid: The image's grid. It is an error if the counts show activity outside it.
        mu: Attenuation at 511 keV in 1/mm. It is an error if the map misses part of the body.
        mu_grid: The grid of `mu`. By default `grid`.
        normalisation: Each bin's efficiency, with its number of crystal pairs. By default that number.
        efficiencies: One for each `(ring, crystal)`, which weighs the pairs of that default.
        factors: Any further factor of each bin, such as the live time or a geometric profile.
        delayed: Delayed coincidences, from which the randoms are fitted. By default any that `prompts` holds.
        randoms: Expected randoms, in place of `delayed`.
        background: Any further expected counts, such as scatter from another program.
        additive: A background that all factors multiply, like STIR's additive sinogram.
        calibration: The scanner's factor, the frame's length and the decay.
        scatter: The scanner's energy window, to have scatter estimated. It needs `mu`.
        resolution_mm: The FWHM of a Gaussian resolution model.
        progress: Whether to show the scatter loop's progress. By default long runs do.
    """
    terms = scan_terms(
        prompts,
        geometry,
        grid,
        mu=mu,
        mu_grid=mu_grid,
        normalisation=normalisation,
        efficiencies=efficiencies,
        factors=factors,
        delayed=delayed,
        randoms=randoms,
        background=background,
        additive=additive,
        calibration=calibration,
        scatter=scatter,
        progress=progress,
    )
    return terms.model(prompts, resolution_mm)


def scan_terms(
    prompts: Prompts,
    geometry: Geometry | Scanner,
    grid: ImageGrid,
    *,
    mu: ArrayLike | None = None,
    mu_grid: ImageGrid | None = None,
    normalisation: PerBin | None = None,
    efficiencies: ArrayLike | None = None,
    factors: PerBin | None = None,
    delayed: ArrayLike | Events | Lines | None = None,
    randoms: PerBin | None = None,
    background: PerBin | None = None,
    additive: PerBin | None = None,
    calibration: Calibration | None = None,
    scatter: EnergyWindow | None = None,
    progress: bool | None = None,
    enlarge_grid: bool = False,
) -> ScanTerms:
    """The parts from which `corrected_model` makes a model, given its arguments.

    With `enlarge_grid`, a grid that cuts through activity is no error, and the result has a larger one.
    """
    if delayed is not None and randoms is not None:
        raise ValueError("Give `delayed` or `randoms`, not both: each stands for all the randoms.")
    if not isinstance(scatter, EnergyWindow | None):
        raise TypeError(f"`scatter` is a {type(scatter).__name__}. Give the scanner's EnergyWindow, or None.")
    if mu is None and (scatter is not None or mu_grid is not None):
        raise ValueError("`scatter` and `mu_grid` need an attenuation map. Give it as `mu`.")
    if isinstance(prompts, Events):
        if delayed is None and randoms is None and not prompts.is_prompt.all():
            delayed = prompts.delayed
        prompts = prompts.prompts
    has_background = any(part is not None for part in (delayed, randoms, background, additive, scatter))
    bins, mu_grid = _bins_for(prompts, geometry, has_background), mu_grid or grid
    per_bin = functools.partial(corrections.per_tof_bin, geometry=bins, given=geometry)

    weights = corrections.full_normalisation(geometry, bins.shape, normalisation, efficiencies, factors)
    if calibration is not None:
        weights = times(weights, calibration.counts_per_unit)
    terms = ScanTerms(bins, grid, weights)
    if mu is not None:
        mu, mu_grid = corrections.checked_map(mu, mu_grid, bins)
        attenuation = expanded_if_small(corrections.attenuation_term(mu, mu_grid, bins))
        terms = dataclasses.replace(terms, attenuation=attenuation)
    if delayed is not None:
        randoms = fitted_randoms(delayed, check_geometry(bins), factors=weights)
    elif randoms is not None:
        randoms = per_bin("randoms", randoms, shares=tof_shares(bins))
    others = [] if background is None else [per_bin("background", background)]
    if additive is not None:
        others.append(times(terms.factors, per_bin("additive", additive)))
    terms = dataclasses.replace(terms, randoms=randoms, other_background=plus(*others) if others else None)

    if can_check(prompts, weights, terms.background, mu):
        try:
            Coverage(bins, weights, terms.background).check(prompts, grid, mu, mu_grid)
        except GridTooSmallError as error:
            if not enlarge_grid:
                raise
            terms = dataclasses.replace(terms, grid=error.grid)
    if scatter is None or mu is None:
        return terms
    estimate = estimate_scatter(
        prompts,
        check_geometry(bins),
        terms.grid,
        mu,
        mu_grid=mu_grid,
        normalisation=weights,
        randoms=terms.background,
        survival=terms.attenuation,
        window=scatter,
        progress=progress,
    )
    return dataclasses.replace(terms, scatter_estimate=estimate)


def _sum_of_any(*parts: PerBin | None) -> PerBin:
    given = [part for part in parts if part is not None]
    return plus(*given) if given else 0.0


def _bins_for(prompts: Prompts, geometry: Geometry | Scanner, has_background: bool) -> Geometry:
    """The geometry, with bins for the events' time of flight if it has none."""
    bins = corrections.binned_geometry(geometry, None)
    if not isinstance(prompts, Events | Lines):
        check_shape("prompts", prompts, bins.shape)
        return bins
    events = checked_events(prompts)
    if bins.tof is not None or not has_tof(events):
        return bins
    if events.tof_bin is not None:
        return bins.with_tof(events.tof)
    return bins.with_tof(_continuous_tof_bins(events, bins)) if has_background or events.tof else bins


def _continuous_tof_bins(events: Events | Lines, geometry: Geometry) -> TOF:
    """Bins in which to hold the background of events with `tof_mm`, over their range."""
    scanner = getattr(geometry, "scanner", None)
    if events.tof is not None:
        fwhm_mm, range_mm = events.tof.fwhm_mm, events.tof.bins * events.tof.bin_mm
    elif scanner is not None and scanner.coincidence_window_ns is not None:
        own = events.tof_fwhm_mm
        fwhm_mm = scanner.timing_fwhm_mm() if own is None or not len(own) else float(np.median(own))
        range_mm = 1000 * scanner.coincidence_window_ns * MM_PER_PS
    else:
        raise ValueError(
            "A background cannot be spread over an unbounded `tof_mm`. Give the scanner its "
            "`coincidence_window_ns`, or the events a `tof` that spans their range."
        )
    bins = min(_MOST_TOF_BINS, math.ceil(_BINS_IN_A_FWHM * range_mm / fwhm_mm))
    return TOF(bins, range_mm / bins, fwhm_mm)
