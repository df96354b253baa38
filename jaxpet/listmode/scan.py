"""What a scanner makes of an image: the sensitivity, the model of a list of events, and simulated lists."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import as_float, check_nonnegative, check_shape
from jaxpet.geometry import TOF, ImageGrid, Lines, Scanner
from jaxpet.geometry.bins import (
    binned_chunks,
    bins_of_events,
    checked_events,
    chunks,
    crystal_locator,
    has_tof,
    modelled_lines,
)
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.sinogram import Geometry
from jaxpet.listmode.conversion import events_in_bins, generator, joined
from jaxpet.listmode.parts import Pairs, Views, parts, sinogram_of_all_pairs
from jaxpet.models import ListModeModel
from jaxpet.models.base import per_bin
from jaxpet.physics import GaussianBlur, attenuation_factors
from jaxpet.physics.normalisation import has_crystal_pairs, live_crystals
from jaxpet.projectors import projector

_EVENTS_PER_CHUNK = 2**20


class Scan:
    """Everything about a list-mode scan but its events. Keep one to reuse its sensitivity for many lists.

    It works on the host, a few views or pairs at a time, so it belongs outside `jit` and `vmap`.

    Args:
        geometry: The bins that could have held an event: a sinogram's, or every crystal pair of a `Scanner`.
            With a span or mashing, events are projected along their bins' lines.
        grid: The image's grid.
        tof: The events' time-of-flight bins, if they are not the geometry's.
        factors: As for `EmissionModel`, with no time-of-flight axis; one number for a `Scanner`. A sinogram's
            default is the number of crystal pairs in each bin.
        efficiencies: One value for each `(ring, crystal)`. Their products, summed over the pairs of a bin,
            multiply its factor.
        mu: An attenuation map in 1/mm, whose attenuation multiplies the factors too.
        mu_grid: Its grid, if that is not `grid`.
        background: Expected randoms and scatter in each bin of the geometry, or for each pair of a `Scanner`.
            It is shared evenly between any finer time-of-flight bins of the events.
        fwhm_mm: The resolution, as for `GaussianBlur`.
    """

    def __init__(
        self,
        geometry: Geometry | Scanner,
        grid: ImageGrid,
        *,
        tof: TOF | None = None,
        factors: ArrayLike | None = None,
        efficiencies: ArrayLike | None = None,
        mu: ArrayLike | None = None,
        mu_grid: ImageGrid | None = None,
        background: ArrayLike = 0.0,
        fwhm_mm: float | Sequence[float] | None = None,
    ) -> None:
        if not isinstance(geometry, Geometry | Scanner) or not isinstance(grid, ImageGrid):
            raise TypeError(
                "A scan needs a SinogramGeometry, ParallelBeam or Scanner, then an ImageGrid, "
                f"but it got a {type(geometry).__name__} and a {type(grid).__name__}."
            )
        self.geometry, self.grid = geometry, grid
        self._geometry_tof = None if isinstance(geometry, Scanner) else geometry.tof
        self.tof = tof or self._geometry_tof
        self._line_shape = () if isinstance(geometry, Scanner) else geometry.with_tof(None).shape
        self._bin_shape = () if isinstance(geometry, Scanner) else geometry.shape
        self._factors = np.asarray(per_bin("factors", 1.0 if factors is None else factors, self._line_shape))
        self._background = np.asarray(per_bin("background", background, self._bin_shape))
        self._efficiencies = _efficiencies(geometry, efficiencies, counts_pairs=factors is None)
        self._mu, self._mu_grid = mu, mu_grid or grid
        self._blur = None if fwhm_mm is None else GaussianBlur(grid, fwhm_mm)

    @property
    def sensitivity(self) -> Float[Array, "..."]:
        """The counts expected from a unit of activity in each voxel."""
        return self._survey[0]

    def model(self, events: Lines) -> ListModeModel:
        """The model of one list. Events outside the geometry expect no counts, and solvers warn of them."""
        return _assembled(events, self.geometry, self.grid, **self.terms(events))

    def terms(self, events: Lines) -> dict[str, Any]:
        """The arguments of `ListModeModel` for one list, with `blur` in place of the operator."""
        events, geometry = checked_events(events), self.geometry
        share = self._background_share(events)
        if isinstance(geometry, Scanner):
            factors, background = self._pair_factors(events, geometry), self._background
            lines = sinogram_of_all_pairs(geometry)
        else:
            (factors, background), lines = self._bin_terms(events, geometry), geometry
        return {
            "blur": self._blur,
            "sensitivity": self.sensitivity,
            "factors": factors,
            "background": background * background.dtype.type(share),
            "total_background": self._total_background(),
            "field_of_view": None if lines is None else FieldOfView.of(lines).mask(self.grid),
        }

    def simulate(self, key: PRNGKeyArray, image: ArrayLike, trues: float | None = None) -> Lines:
        """Draw the events of one scan, shuffled. `trues` scales the image so that it gives that many."""
        check_shape("image", image, self.grid.shape)
        check_nonnegative("image", image, "Activity must be finite and at least 0.")
        image, tof, found, rng = as_float(image), self.tof, [], generator(key)
        if trues is not None:
            check_nonnegative("trues", trues, "Give the expected number of true events.")
            if not (expected := (self.sensitivity * image).sum()) > 0:
                raise ValueError("`image` gives no counts in this scan. Put activity in the field of view.")
            image = image * (trues / expected)
        if self._geometry_tof not in (None, tof):
            raise ValueError("Simulate in the geometry's own time-of-flight bins: leave `tof` out.")
        image = image if self._blur is None else self._blur(image)
        share = 1 if tof is None or self._geometry_tof is not None else 1 / tof.bins
        for part in parts(self.geometry, 1 if tof is None else tof.bins):
            mean = np.asarray(part.projector(self.grid, tof)(image)) * self._part_factors(part)
            mean += share * part.take(self._background)
            # Independent Poisson counts are a Poisson total, shared out at random.
            edges = np.cumsum(mean, dtype=np.float64)
            draws = np.sort(rng.uniform(0, edges[-1], rng.poisson(edges[-1])))
            found.append(events_in_bins(part, edges.searchsorted(draws, side="right"), tof))
        return joined(found, rng)

    @property
    def _window(self) -> TOF | None:
        """All the time-of-flight bins as one, which projects to their sum at a fraction of the cost."""
        widths = [tof.bins * tof.bin_mm for tof in (self.tof, self._geometry_tof) if tof is not None]
        return None if self.tof is None else TOF(1, min(widths), self.tof.fwhm_mm)

    @functools.cached_property
    def _survey(self) -> tuple[Array, np.ndarray]:
        """The sensitivity, and the factors of a sinogram's lines."""
        varies = self._line_shape and (self._mu is not None or self._efficiencies is not None)
        table = np.empty(self._line_shape, self._factors.dtype) if varies else self._factors
        total = jnp.zeros(self.grid.shape, self._factors.dtype)
        for part in parts(self.geometry, 1):
            lines, factors = part.projector(self.grid, self._window), self._part_factors(part)
            total += lines.T(np.broadcast_to(factors, lines.out_shape).astype(total.dtype))
            # Otherwise the parts would pile up, waiting their turn.
            total.block_until_ready()
            if varies:
                part.take(table)[...] = factors
        return total if self._blur is None else self._blur.T(total), table

    def _part_factors(self, part: Views | Pairs) -> np.ndarray:
        factors = part.take(self._factors)
        if self._efficiencies is not None:
            factors = factors * part.pairs(self._efficiencies)
        if self._mu is not None:
            factors = factors * np.asarray(attenuation_factors(part.projector(self._mu_grid, None), self._mu))
        return factors

    def _bin_terms(self, events: Lines, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        """The factor and the background of each event's bin."""
        table = self._survey[1]
        factors = np.empty(len(events), table.dtype)
        background = np.zeros(len(events), self._background.dtype) if self._background.any() else None
        for part, bins in binned_chunks(events, geometry):
            factors[part] = _looked_up(table, bins, geometry.shape)
            if background is not None:
                background[part] = _looked_up(self._background, bins, geometry.shape)
        return factors, np.zeros((), table.dtype) if background is None else background

    def _pair_factors(self, events: Lines, scanner: Scanner) -> np.ndarray:
        if events.start.shape[1] != 3:
            raise ValueError("The events are 2D, but a scanner's are 3D. Use a ParallelBeam.")
        factors, locate = np.full(len(events), self._factors), crystal_locator(scanner)
        for part in chunks(len(events), _EVENTS_PER_CHUNK):
            some = events[part].without_tof()
            if self._mu is not None:
                survival = attenuation_factors(projector(some.padded(), self._mu_grid), self._mu)
                factors[part] *= np.asarray(survival)[: len(some)]
            if self._efficiencies is not None:
                for points in (some.start, some.end):
                    ring, crystal = np.rint(locate(np.asarray(points).T)).astype(np.intp)
                    ring, crystal = ring.clip(0, scanner.rings - 1), crystal % scanner.crystals_per_ring
                    factors[part] *= self._efficiencies[ring, crystal]
        return factors

    def _background_share(self, events: Lines) -> float:
        """The part of a bin's background that belongs to an event's own time-of-flight bin, or to a mm."""
        if not has_tof(events):
            if self.tof is not None:
                raise ValueError("The events have no time of flight. Use a geometry or a scan without it.")
            return 1
        if events.tof_bin is not None and events.tof != self.tof:
            raise ValueError("The events' time-of-flight bins are not this scan's. Give it `tof=events.tof`.")
        if (tof := self._geometry_tof or self._window) is not None:
            return (1 if events.tof is None or events.tof_bin is None else events.tof.bin_mm) / tof.bin_mm
        if self._background.any():
            raise ValueError(
                "`background` cannot be spread over an unbounded `tof_mm`. Give `tof`, its range."
            )
        return 1

    def _total_background(self) -> float:
        bins = math.prod(self._bin_shape)
        if isinstance(self.geometry, Scanner):
            bins = math.comb(self.geometry.rings * self.geometry.crystals_per_ring, 2)
        return float(self._background.mean(dtype=np.float64)) * bins


def model(events: Lines, geometry: Geometry | Scanner, grid: ImageGrid, **terms: Any) -> ListModeModel:
    """The model of a list of events, with a sensitivity that covers every bin of `geometry`.

    The keywords are those of `Scan`: `factors`, `efficiencies`, `mu`, `background`, `fwhm_mm` and so on.

    Example:
        >>> model = listmode.model(events, geometry, grid, mu=mu, fwhm_mm=4.0)
        >>> result = osem(model, events.counts, subsets=17)
    """
    if checked_events(events).tof_bin is not None:
        terms = {"tof": events.tof} | terms
    # The scan's sinogram of factors is freed before the events' projector is built.
    return _assembled(events, geometry, grid, **Scan(geometry, grid, **terms).terms(events))


def simulate(
    key: PRNGKeyArray,
    image: ArrayLike,
    geometry: Geometry | Scanner,
    grid: ImageGrid,
    *,
    trues: float | None = None,
    **terms: Any,
) -> Lines:
    """Draw the shuffled events of one scan of `image`. The other keywords are those of `Scan`.

    With `trues`, the image is first scaled so that it is expected to give that many events, background aside.
    """
    return Scan(geometry, grid, **terms).simulate(key, image, trues)


def _assembled(
    events: Lines, geometry: Geometry | Scanner, grid: ImageGrid, blur: GaussianBlur | None, **terms: Any
) -> ListModeModel:
    if not isinstance(geometry, Scanner):
        events = modelled_lines(checked_events(events), geometry, bins_of_events(events, geometry))
    lines = projector(events, grid)
    return ListModeModel(lines if blur is None else lines @ blur, **terms)


def _efficiencies(
    geometry: Geometry | Scanner, given: ArrayLike | None, counts_pairs: bool
) -> Float[np.ndarray, "ring crystal"] | None:
    """What each crystal weighs, or `None` if crystals add nothing to the factors."""
    if isinstance(geometry, Scanner):
        scanner, merges_pairs = geometry, False
    elif has_crystal_pairs(geometry):
        if given is None and not counts_pairs:
            return None
        scanner, merges_pairs = geometry.scanner, geometry.merges_pairs
    elif given is None:
        return None
    else:
        raise ValueError("These bins do not belong to crystal pairs. Put the `efficiencies` into `factors`.")
    values = live_crystals(scanner) if given is None else given
    check_shape("efficiencies", values, (scanner.rings, scanner.crystals_per_ring))
    values = np.asarray(per_bin("efficiencies", values, np.shape(values)))
    return values if merges_pairs or (values != 1).any() else None


def _looked_up(values: np.ndarray, bins: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Entries of values that broadcast to `shape`, by flat index; 0 for an index of -1."""
    if values.shape == shape[len(shape) - values.ndim :]:
        found = values.take(bins % values.size)
    else:
        found = np.broadcast_to(values, shape)[np.unravel_index(np.maximum(bins, 0), shape)]
    return np.where(bins >= 0, found, 0)
